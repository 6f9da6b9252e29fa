"""For the hosts whose users give every run the same folder: keeps an old run's files from passing for the new one's."""

from contextlib import suppress
from itertools import count, filterfalse

import torch.distributed as dist

from lightning_gradguard.engine import bad_step_file
from lightning_gradguard.engine.process_group import has_process_group
from lightning_gradguard.report import jsonl, page, patches
from lightning_gradguard.report.folder import located

FOLDER_NAME = "gradguard_earlier"
_FILES = (jsonl.FILE_NAME, jsonl.SUMMARY_NAME, page.FILE_NAME, patches.FILE_NAME, bad_step_file.FILE_NAME)


def set_aside(log_dir: str) -> None:
    """Move them to a folder below. If `log_dir` cannot be written, the run's first file says so."""
    with suppress(OSError, ValueError, ImportError):
        filesystem, path = located(log_dir)
        path = path.rstrip("/")
        earlier = [name for name in _FILES if filesystem.isfile(f"{path}/{name}")]
        if earlier and not (has_process_group() and dist.get_rank()):
            below = next(filterfalse(filesystem.exists, (f"{path}/{FOLDER_NAME}/{number}" for number in count(1))))
            filesystem.makedirs(below)
            for name in earlier:
                filesystem.mv(f"{path}/{name}", f"{below}/{name}")

"""A faulty fit with a progress bar and a logging set-up. usage: python console.py BAR SETUP"""

import logging
import sys
import warnings

from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from training import Net, fit

from lightning_gradguard import GradGuard


def middle(h, x):
    return h.round()  # [bold]kept[/bold] :smile:


bar, setup = sys.argv[1:]
warnings.simplefilter("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
if setup == "root":
    logging.basicConfig()
elif setup == "own":
    logging.getLogger("lightning_gradguard").addHandler(logging.StreamHandler())
elif setup == "silenced":
    logging.getLogger("lightning_gradguard").setLevel(logging.ERROR)
bars = {"none": [], "tqdm": [TQDMProgressBar()], "rich": [RichProgressBar()]}[bar]
fit(Net(middle), GradGuard(), *bars, enable_progress_bar=bool(bars))

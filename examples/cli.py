"""The binned model, with its callbacks set in YAML. It needs `jsonargparse[signatures]`.

python examples/cli.py fit --config examples/cli.yaml
"""

from binned_output import Model
from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI(Model)

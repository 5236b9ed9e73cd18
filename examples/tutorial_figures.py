"""Run docs/tutorial.md, and save the figure that each image in it follows."""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def draw(folder):
    page, names = (DOCS / "tutorial.md").read_text("utf-8"), {}
    for code, image in re.findall(r"```python\n(.*?)```|\]\((figures/.*?)\)", page, re.DOTALL):
        if code:
            exec(code, names)
        else:
            (folder / image).parent.mkdir(exist_ok=True)
            plt.savefig(folder / image, dpi=80)
            plt.close()


if __name__ == "__main__":
    draw(Path(sys.argv[1]) if len(sys.argv) > 1 else DOCS)

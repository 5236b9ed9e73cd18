"""What the command line prints. Names come from the user's file, so they are never markup."""

import math

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxreg.text import printable


def print_fit(
    target: str, n_obs: int, intercept: float, coef: dict[str, float], r_squared: float
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("term", overflow="fold")
    table.add_column("coefficient", justify="right", no_wrap=True)
    for name, value in [("(intercept)", intercept), *coef.items()]:
        table.add_row(_literal(name), f"{value:.7g}")
    print_message(f"Least squares for {target}, on {n_obs:,} rows")
    Console().print(table)
    undefined = math.isnan(r_squared)
    print_message(
        "R² is undefined: the target is constant" if undefined else f"R² = {r_squared:.6f}"
    )


def print_message(message: str, to_stderr: bool = False) -> None:
    Console(stderr=to_stderr, soft_wrap=True).print(_literal(message))


def _literal(text: str) -> Text:
    return Text(printable(text))

"""Serves outside.py: "fit" runs adelie, and "save" writes its answer."""

import os
import sys
from pathlib import Path

import adelie
import numpy as np

folder = Path(sys.argv[1])
y, lambdas = np.fromfile(folder / "y"), np.fromfile(folder / "lambdas")
X = np.fromfile(folder / "X").reshape(-1, len(y)).T
family = adelie.glm.binomial if (folder / "is_logistic").exists() else adelie.glm.gaussian
settings = {"early_exit": False, "progress_bar": False, "n_threads": os.cpu_count()}
if (folder / "group_size").exists():
    settings["groups"] = np.arange(0, X.shape[1], int(np.fromfile(folder / "group_size")[0]))
if (folder / "tolerance").exists():
    settings["tol"] = np.fromfile(folder / "tolerance")[0]

print("ready", flush=True)
for request in sys.stdin:
    if request.strip() == "fit":
        found = adelie.grpnet(X, family(y), lmda_path=lambdas, **settings)
    else:
        found.betas.toarray().tofile(folder / "answer")
    print("done", flush=True)

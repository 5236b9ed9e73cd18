import numpy as np
import pytest

import jaxreg


def test_split():
    labels = np.arange(1000) % 10 == 0
    parts = jaxreg.split(labels, validation=0.1, test=0.3, seed=4, stratify=labels)
    assert [(len(part), labels[part].sum()) for part in parts] == [(600, 60), (100, 10), (300, 30)]
    assert sorted(np.concatenate(parts)) == list(range(1000))
    assert (jaxreg.split(1000).test == jaxreg.split(1000).test).all()
    assert (jaxreg.split(1000).test != jaxreg.split(1000, seed=1).test).any()
    assert len(jaxreg.split(10, validation=0).validation) == 0
    for arguments in [(2,), (100, 0.5, 0.5), (100, -0.1), (10.5,)]:
        with pytest.raises(jaxreg.InputError):
            jaxreg.split(*arguments)

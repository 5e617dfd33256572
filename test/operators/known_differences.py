"""What the sweep leaves out, and the differences from the CPU that are no faults."""

from fnmatch import fnmatchcase
from typing import NamedTuple

# These run only on CUDA or on sparse tensors, or have tests of their own.
LEFT_OUT = "jiterator* sparse* to_sparse *attention*"


class Known(NamedTuple):
    """Each of the first four is a list of patterns, with spaces between them."""

    operators: str
    inputs: str
    faults: str
    # In these, ? stands for a space.
    details: str
    reason: str


KNOWN = [
    Known(
        "*empty* resize_ resize_as_ rand* bernoulli cauchy exponential geometric log_normal"
        " multinomial normal* uniform *dropout* *rrelu *_lowrank *fractional_max_pool*",
        "*",
        "value gradient sign* NaN*",
        "*",
        "The results are random, or not initialized.",
    ),
    Known(
        "topk kthvalue sort argsort *median* mode",
        "*",
        "value gradient",
        "*value?1?has* *gradient?0?has*",
        "Of equal values, any may be chosen.",
    ),
]


def _matches(text, patterns):
    return any(fnmatchcase(text, pattern) for pattern in patterns.split())


def is_left_out(name):
    return _matches(name, LEFT_OUT)


def explains(finding):
    texts = finding.operator, finding.inputs, finding.fault, finding.detail
    return any(all(map(_matches, texts, known)) for known in KNOWN)

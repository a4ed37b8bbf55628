"""From the IR to JAX: one numeric rule per operator, and the interpreter that traces them."""

from . import ops as ops
from .cpu import call as call

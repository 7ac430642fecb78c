"""What kind of work an op does, by its name."""

import functools
import re
from enum import Enum, auto

from profiler_suite.trace.categories import COLLECTIVE_RECORD
from profiler_suite.trace.scopes import COMPILED_GRAPH, SUBCLASS_DISPATCH

WAITING = "waiting for other ranks"  # stands for an op's name
DISPATCH = " dispatch"  # after a tensor subclass, it names the row of that class's Python code
DTENSOR = "DTensor"
LIKELY_DTENSOR = "tensor subclass (probably DTensor)"
SOME_SUBCLASS = "tensor subclass"
_HOST_COLLECTIVES = ("gloo:", "mpi:")  # they run on threads of their own
COLLECTIVE_SCOPES = (*_HOST_COLLECTIVES, "nccl:", "xccl:", "hccl:")
_COMMUNICATION = (WAITING, "c10d::", "_c10d_functional::", "c10d_functional::", COLLECTIVE_RECORD)


class OpKind(Enum):
    """The kinds of work that findings and rates tell apart."""

    PRODUCT = auto()
    DECOMPOSITION = auto()
    ELEMENTWISE = auto()
    COPY = auto()
    INDEXING = auto()
    BOOKKEEPING = auto()
    COMPILED = auto()
    COMMUNICATION = auto()
    RUNTIME = auto()
    OTHER = auto()


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = _words("mm bmm mv dot vdot matmul linear int_mm scaled_mm outer ger")
ACCUMULATING_PRODUCTS = _words("addmm baddbmm addbmm addmv addr addmm_activation")
_UNARY = _words("abs neg sqrt rsqrt reciprocal square sign sgn exp log tanh sigmoid relu gelu silu round nan_to_num")
_BINARY = _words("add sub rsub mul div pow maximum minimum clamp_min clamp_max eq ne lt le gt ge copysign")
_TERNARY = _words("addcmul addcdiv lerp where clamp")
ARITY = {name: arity for arity, names in enumerate((_UNARY, _BINARY, _TERNARY), 1) for name in names}
REDUCTIONS = _words("sum mean norm linalg_vector_norm amax amin max min all any var std")
DECOMPOSITIONS = _words("eigh eigvalsh eig symeig qr geqrf svd svdvals cholesky inv inverse")
FILLS = _words("fill zero")
FUSED_OPTIMIZERS = _words("fused_sgd fused_adam fused_adamw fused_adagrad")
COPIES = _words("copy to_copy to clone contiguous cat stack repeat flip roll triu tril")
_INDEXING = _words(
    "index index_put index_put_impl index_select index_copy index_add gather scatter scatter_add take put "
    "masked_select masked_scatter masked_fill nonzero triu_indices tril_indices"
)
_BOOKKEEPING = _words(
    "view view_as reshape reshape_alias unsafe_view as_strided select slice narrow split unbind chunk t mT transpose "
    "permute movedim expand expand_as squeeze unsqueeze flatten unflatten diagonal detach alias empty empty_like "
    "empty_strided new_empty resize resolve_conj result_type item local_scalar_dense lift_fresh"
)
_LINEAR_ALGEBRA = re.compile(r"linalg_(?!vector_norm|check_errors|cross).*|cholesky.*|triangular_solve|ormqr")
_ORDERING = re.compile(r"sort|topk|kthvalue|(nan)?median|fft_.*")
_RUNTIME_CALL = re.compile(r"(cuda|cu|hip|ze|ur|pi)[A-Z]\w+")
_COMPILED = (COMPILED_GRAPH, "triton_")
_ENTERS_COMPILED = ("Torch-Compiled Region", "TorchDynamo Cache Lookup", "Pregraph bytecode", "AOTDispatcher ")
_KINDS = {
    **dict.fromkeys(PRODUCTS | ACCUMULATING_PRODUCTS, OpKind.PRODUCT),
    **dict.fromkeys(ARITY.keys() | REDUCTIONS | FILLS | FUSED_OPTIMIZERS, OpKind.ELEMENTWISE),
    **dict.fromkeys(COPIES, OpKind.COPY),
    **dict.fromkeys(_INDEXING, OpKind.INDEXING),
    **dict.fromkeys(_BOOKKEEPING, OpKind.BOOKKEEPING),
}


@functools.lru_cache(maxsize=4096)
def base_name(op: str) -> str:
    """Return an aten op's plain name, such as `add` for `aten::_foreach_add_`; for any other op, ""."""
    return op.removeprefix("aten::").strip("_").removeprefix("foreach_") if op.startswith("aten::") else ""


def routine_name(op: str) -> str:
    """Return the name of a linear-algebra routine, such as `inv` for `aten::linalg_inv_ex`."""
    return base_name(op).removeprefix("linalg_").removesuffix("_ex")


def is_decomposition(op: str) -> bool:
    return routine_name(op) in DECOMPOSITIONS


@functools.cache
def is_linear_algebra(op: str) -> bool:
    """Whether the op decomposes a matrix, solves with it or computes a function of it, and so needs all its rows."""
    return is_decomposition(op) or bool(_LINEAR_ALGEBRA.fullmatch(base_name(op)))


@functools.cache
def is_ordering(op: str) -> bool:
    """Whether each of the op's results may depend on any of its inputs, as in a sort or a Fourier transform."""
    return bool(_ORDERING.fullmatch(base_name(op)))


def is_communication(op: str) -> bool:
    """Whether the op starts a collective or waits for one."""
    return op.startswith(_COMMUNICATION)


def is_host_collective(name: str) -> bool:
    return name.startswith(_HOST_COLLECTIVES)


def is_convolution(op: str) -> bool:
    """Whether the op is a convolution. cuDNN runs those in TF32 by default, whatever is set for matrix products."""
    return "convolution" in base_name(op)


def is_foreach(op: str) -> bool:
    return op.startswith("aten::_foreach_")


def takes_lists(op: str) -> bool:
    """Whether the op works on whole lists of tensors."""
    return is_foreach(op) or base_name(op) in FUSED_OPTIMIZERS


@functools.lru_cache(maxsize=4096)
def op_kind(op: str) -> OpKind:
    if op.startswith(_COMPILED):
        return OpKind.COMPILED
    if is_communication(op):
        return OpKind.COMMUNICATION
    if _RUNTIME_CALL.fullmatch(op):
        return OpKind.RUNTIME
    if op.startswith(_ENTERS_COMPILED) or op == SUBCLASS_DISPATCH or op.endswith(DISPATCH):
        return OpKind.BOOKKEEPING
    return OpKind.DECOMPOSITION if is_decomposition(op) else _KINDS.get(base_name(op), OpKind.OTHER)

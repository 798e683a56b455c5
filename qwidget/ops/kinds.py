"""The one table of what each torch operation is. Whatever is not listed computes, and so has a site."""

import enum
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qwidget.ops.calls import Call
from qwidget.trees import Hole

Shape = tuple[int, ...]


class Kind(enum.Enum):
    INPUT = enum.auto()  # a model input
    COMPUTE = enum.auto()
    MOVE = enum.auto()  # moves or selects values, so its result stays on its input's grid
    FILL = enum.auto()  # takes only shape, dtype and device from its operand
    ALIAS = enum.auto()  # shows a write to the other views of a tensor; not the model's own call
    MARKER = enum.auto()  # where a prepared model has a quantizer
    GUARD = enum.auto()  # hands a value to Python
    OPAQUE = enum.auto()  # ran where the tape cannot see


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


METADATA = _words("""
    size dim ndim ndimension shape numel nelement len dtype device layout stride storage_offset element_size
    itemsize nbytes get_device requires_grad grad grad_fn retain_grad retains_grad names name output_nr version
    base is_leaf is_contiguous is_floating_point is_complex is_cuda is_cpu is_mps is_xpu is_xla is_meta is_nested
    is_sparse is_sparse_csr is_quantized is_mkldnn is_inference is_signed is_conj is_neg is_pinned is_shared
    is_same_size is_view is_functional_tensor is_zerotensor has_names result_type register_hook hash dir
    sym_size sym_numel sym_stride
""")
MEMORY_ESCAPES = _words("numpy array dlpack data_ptr storage untyped_storage cuda_array_interface reduce_ex")
DROPOUTS = _words("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout")
MAX_POOLS = frozenset(
    f"{adaptive}max_pool{rank}d{indices}"
    for adaptive in ("", "adaptive_")
    for rank in "123"
    for indices in ("", "_with_indices")
)
CASTS = _words("to type type_as float double half bfloat16 cpu cuda")
TO_INTEGER = CASTS | _words("long int short byte char")  # all that can cast to integers
DETACHES = _words("detach data")
_MOVES = (MAX_POOLS | CASTS | DETACHES) | _words("""
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute transpose t mt swapaxes
    swapdims movedim moveaxis contiguous clone alias expand expand_as broadcast_to repeat repeat_interleave tile
    getitem select narrow slice index index_select masked_select gather take take_along_dim split split_with_sizes
    tensor_split hsplit vsplit dsplit chunk unbind unfold as_strided diagonal flip fliplr flipud roll rot90 tril
    triu pixel_shuffle pixel_unshuffle channel_shuffle atleast_1d atleast_2d atleast_3d as_tensor asarray relu
    topk sort msort kthvalue median amax amin pack_padded_sequence pad_packed_sequence unsafe_view
    positive broadcast_tensors meshgrid upsample_nearest1d upsample_nearest2d upsample_nearest3d
""")
_FILLS = _words("""
    zeros_like ones_like full_like empty_like rand_like randn_like randint_like
    new_zeros new_ones new_full new_empty new_tensor
""")
FROM_PYTHON = _words("tensor as_tensor asarray new_tensor")  # they can make a tensor of an array or a list
RANDOM = _words("rand randn randint randperm rand_like randn_like randint_like normal uniform bernoulli multinomial")
RESIZINGS = CASTS | _words("view reshape expand broadcast_to repeat tile")
INPUT, OVERWRITE, GETITEM, SETITEM, ITEM, LEN = "input", "overwrite", "getitem", "setitem", "item", "len"
LINEAR, FAKE_QUANTIZE = "linear", "fake_quantize"
ADD, MUL, DIV, ADDMM = "add", "mul", "div", "addmm"
PACKING = "pack_padded_sequence"  # its second operand, the lengths, has to be on the CPU
TEXTS = _words("repr format")
# Kernels that run outside every traced call when a constant is made of an array, and the op type of each.
CONVERSIONS = {"detach": "detach", "to_copy": "to"}
FROM_ARRAY = "lift_fresh"
_OWN = {INPUT: Kind.INPUT, OVERWRITE: Kind.ALIAS, "quantizer_marker": Kind.MARKER}
# Their second operand only lends its shape or dtype.
BORROWS_METADATA = _words("to type_as view_as reshape_as expand_as")

CONVOLUTIONS = _words("conv1d conv2d conv3d")
TRANSPOSED_CONVOLUTIONS = _words("conv_transpose1d conv_transpose2d conv_transpose3d")
AFFINE = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {"linear"}  # called as (input, weight, bias, ...)
PLAIN_LAYERS = AFFINE - TRANSPOSED_CONVOLUTIONS
MATMULS = _words("matmul mm bmm addmm baddbmm mv einsum grouped_mm")
STACKED_PRODUCTS = _words("matmul bmm")
GEMMS = AFFINE | MATMULS
LOOKUPS = _words("embedding embedding_bag")
RECURRENT = _words("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
WEIGHTED = GEMMS | LOOKUPS | RECURRENT
ATTENTION = "scaled_dot_product_attention"
BATCH_NORM = "batch_norm"
UNFOLDINGS = (("div", BATCH_NORM), ("div", "add", BATCH_NORM))  # what follows a layer in torch's QAT fusion
RELUS = _words("relu relu6")
# They raise e to their input, so a very negative value there is a mask.
EXPONENTIALS = _words("softmax log_softmax logsumexp exp") | {ATTENTION}
_FAMILIES = {"conv": AFFINE - {"linear"}, "relu": RELUS, "plain_relu": {"relu"}}
CONCATENATIONS = _words("cat stack hstack vstack dstack")
WRITES = _words("""
    setitem index_put put scatter scatter_add scatter_reduce index_copy index_add masked_scatter
    slice_scatter select_scatter diagonal_scatter
""")  # into a part of their first operand
CHOICES = _words("where")
JOINS = CONCATENATIONS | WRITES | CHOICES | _words("column_stack row_stack block_diag")
ARITHMETIC = _words("add sub rsub mul div neg")
SOFTMAXES = _words("softmax")
# Beyond these inputs, an op's result is constant to within a few parts in ten thousand.
_RESPONSIVE: dict[str, tuple[float, float]] = {
    "sigmoid": (-8, 8),
    "tanh": (-4, 4),
    "erf": (-3, 3),
    "hardsigmoid": (-3, 3),
    "relu6": (0, 6),
    "relu": (0, math.inf),
    "hardswish": (-3, math.inf),
    "gelu": (-4, math.inf),
    "log_sigmoid": (-math.inf, 8),
    **dict.fromkeys(("silu", "mish", "elu", "selu", "softplus", "exp"), (-10, math.inf)),
}
AVERAGE_POOLS = frozenset(f"{adaptive}avg_pool{rank}d" for adaptive in ("", "adaptive_") for rank in "123")
# Their gradient says nothing of what a change in their input does.
STEPWISE = _words("round floor ceil trunc sign sgn heaviside floor_divide fake_quantize_per_tensor_affine")
ORDERINGS = _words("topk sort argsort argmax argmin max min")
LINEAR_LAYERS = _words("linear addmm matmul mm")
AVERAGES = AVERAGE_POOLS | _words("mean sum interpolate")
# Elementwise, and f(s x) = s f(x) for a positive s.
HOMOGENEOUS = CASTS | DETACHES | DROPOUTS | _words("relu leaky_relu prelu abs neg mul div contiguous clone")
# Where the gain stands among each norm's arguments. The shift, if it takes one, comes next.
_GAINS = {"layer_norm": 2, "rms_norm": 2, "group_norm": 2, "instance_norm": 3, BATCH_NORM: 3}
NORMS = frozenset(_GAINS)
PERMUTATIONS = _words("permute transpose t mt swapaxes swapdims movedim moveaxis")
RESHAPES = _words("view view_as unsafe_view reshape reshape_as flatten unflatten ravel squeeze unsqueeze")
# They pick or repeat the elements of their first operand, whatever their values. Any other operand is an index.
REARRANGEMENTS = PERMUTATIONS | _words("""
    getitem select narrow index_select gather take_along_dim split split_with_sizes tensor_split chunk unbind unfold
    expand broadcast_to repeat repeat_interleave tile flip roll pad
""")
REDUCTIONS = _words("sum mean nansum nanmean prod amax amin max min argmax argmin median logsumexp var std any all")
# They can put a sequence together from its steps.
ASSEMBLIES = CONCATENATIONS | _words("setitem overwrite pad_packed_sequence pad_sequence")
# They judge values and are never quantized: comparisons, and the losses that a model computes when it is given labels.
VERDICTS = _words("""
    bool item tolist int index format repr eq ne lt le gt ge equal allclose isnan isinf isfinite any all argmax argmin
    cross_entropy nll_loss mse_loss l1_loss binary_cross_entropy binary_cross_entropy_with_logits ctc_loss
""")
CHANNELS_FIRST = (AFFINE - {"linear"}) | _words("batch_norm group_norm instance_norm")
CHANNELS_LAST = MATMULS | LOOKUPS | RECURRENT | {"linear", "layer_norm", ATTENTION}

# Calls to these are recorded with their leading arguments by position, however they were written.
LEADING_ARGUMENTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(AFFINE, ("input", "weight", "bias")),
    **dict.fromkeys(LOOKUPS, ("input", "weight")),
}
# Operands are told apart by position, so those that come by keyword are put in this order.
OPERAND_KEYWORDS = ("input", "query", "key", "value", "other", "mat1", "mat2", "batch1", "batch2", "vec")

_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "clip": "clamp",
    "special_expit": "sigmoid",
    "linalg_matmul": "matmul",
}
_OPERATORS = "add|sub|mul|div|truediv|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift"
_OPERATOR_FORM = re.compile(rf"__([ir])({_OPERATORS})__")


def name_of(func: Callable[..., Any]) -> tuple[str, bool]:
    """The op type of a torch function, and whether its name says that it writes to its first argument."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        attribute = func.__self__  # type: ignore[attr-defined]
        return getattr(attribute, "fget", attribute).__name__.strip("_").lower(), name == "__set__"
    name = name.split(".")[0]  # an overload, such as add.Tensor
    if form := _OPERATOR_FORM.fullmatch(name):
        name, writes = form[2], form[1] == "i"
    else:
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    name = name.strip("_").lower()
    return _SYNONYMS.get(name, name), writes


def is_reflected(func: Callable[..., Any]) -> bool:
    """Whether it is an operator such as `__rsub__`, whose first argument stands on the right."""
    form = _OPERATOR_FORM.fullmatch(getattr(func, "__name__", ""))
    return form is not None and form[1] == "r"


def refine_name(op_type: str, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """`nn.ReLU6` calls hardtanh."""
    if op_type == "hardtanh":
        bounds = (*args[1:3], *(kwargs[key] for key in ("min_val", "max_val") if key in kwargs))
        return "relu6" if bounds == (0, 6) else op_type
    return op_type


def kind_of(call: Call, operands: int) -> Kind:
    op_type = call.op_type
    if op_type in _OWN:
        return _OWN[op_type]
    if op_type in _FILLS and operands < 2:  # a second operand gives the values
        return Kind.FILL
    moves = (
        op_type in _MOVES
        or (op_type in DROPOUTS and not (is_training(call) and call.argument(1, "p", 0.5)))
        or (op_type in ("max", "min") and operands == 1)
        or (op_type == "interpolate" and call.argument(3, "mode", "nearest").startswith("nearest"))
        or (op_type == "pad" and not call.argument(3, "value"))  # zero is on every grid
    )
    return Kind.MOVE if moves else Kind.COMPUTE


def may_fill(op_type: str) -> bool:
    """Whether its result may be a constant though its first operand is none."""
    return op_type in _FILLS


def makes_activation(call: Call, kind: Kind) -> bool:
    """Whether the result is no constant even if the operands are: a layer's, such as a position embedding, or noise."""
    op_type = call.op_type
    is_random = op_type in RANDOM or (op_type in DROPOUTS and kind is Kind.COMPUTE)
    return kind in (Kind.INPUT, Kind.OPAQUE) or op_type in AFFINE or op_type in LOOKUPS or is_random


def is_training(call: Call) -> bool:
    """Whether a dropout or batch norm runs in training mode."""
    return bool(call.argument(5 if call.op_type == BATCH_NORM else 2, "training", call.kwargs.get("train")))


def is_custom(call: Call) -> bool:
    """Whether this is an operator whose inner steps are hidden, such as one from outside torch."""
    name = getattr(getattr(call.func, "overloadpacket", call.func), "_qualified_op_name", "aten::")
    return not name.startswith(("aten::", "prims::")) or is_higher_order(call.func)


def is_higher_order(func: Callable[..., Any]) -> bool:
    """Whether it runs functions that it is given, as `flex_attention` does."""
    return isinstance(func, torch._ops.HigherOrderOperator)


def bias_position(op_type: str) -> int | None:
    """The argument that holds a layer's bias, or would."""
    return 2 if op_type in AFFINE else 0 if op_type == ADDMM else None


def gain_and_shift(call: Call) -> list[int]:
    """The operands with which a norm scales and shifts its result; none if it has no gain."""
    position = _GAINS.get(call.op_type)
    if position is None:
        return []
    if position == 3 and getattr(call.func, "__module__", None) != "torch.nn.functional":
        position = 1  # torch's own functions take them before the statistics
    gain, shift = call.argument(position, "weight"), call.argument(position + 1, "bias")
    return [each.index for each in (gain, shift) if isinstance(each, Hole)] if isinstance(gain, Hole) else []


def ordering_dim(call: Call) -> int:
    """The dimension along which a topk, sort, max or min picks."""
    return int(call.argument(2 if call.op_type == "topk" else 1, "dim", -1))


def responsive_range(call: "Call") -> tuple[float, float] | None:
    """The inputs that a saturating op on one tensor tells apart; None for any other op."""
    if call.op_type == "hardtanh":
        return call.argument(1, "min_val", -1), call.argument(2, "max_val", 1)
    if call.op_type in ("clamp", "clamp_min", "clamp_max"):
        low = None if call.op_type == "clamp_max" else call.argument(1, "min")
        high = None if call.op_type == "clamp_min" else call.argument(1 if call.op_type == "clamp_max" else 2, "max")
        return -math.inf if low is None else low, math.inf if high is None else high
    if call.op_type == "softplus" and call.argument(1, "beta", 1) != 1:
        return None
    return _RESPONSIVE.get(call.op_type)


def in_family(op_type: str, family: str) -> bool:
    """Backends write "conv" for every convolution, "relu" for relu and relu6, and "plain_relu" for relu alone."""
    return op_type == family or op_type in _FAMILIES.get(family, ())


@functools.cache
def known_op_types() -> frozenset[str]:
    """What torch's own functions are called here, and the families. Custom ops have other names."""
    names = (name.strip("_").lower() for owner in (torch, torch.Tensor, torch.nn.functional) for name in dir(owner))
    return frozenset(names) - _SYNONYMS.keys() | _FAMILIES.keys() | {"input", "add_scalar", "mul_scalar"}


def spelled_here(op_type: str) -> str:
    """The op type that a user means by "Softmax" or "concat"."""
    name = op_type.strip().lower()
    return _SYNONYMS.get(name, name)


def factors(op_type: str, operands: int) -> Sequence[int]:
    """Which operands a conv, linear or matmul multiplies."""
    if op_type in ("addmm", "baddbmm"):
        return (1, 2)
    return range(operands) if op_type == "einsum" else (0, 1)


def first_recurrent_weight(op_type: str) -> int:
    """The weights of a recurrent layer follow its input and its state."""
    return 3 if op_type.startswith("lstm") else 2


def weight_axes(call: Call, shapes: Sequence[Shape]) -> dict[int, int | None]:
    """The operands that are weights if they are constant, each with its output channel axis."""
    op_type = call.op_type
    if op_type in AFFINE | LOOKUPS:
        position = 0 if op_type in LOOKUPS and len(shapes[0]) == 2 and _table_comes_first(call) else 1
        return {position: (int(op_type in TRANSPOSED_CONVOLUTIONS) if len(shapes[position]) > 1 else None)}
    if op_type in RECURRENT:
        first = first_recurrent_weight(op_type)
        return {position: 0 for position, shape in enumerate(shapes) if position >= first and len(shape) == 2}
    if op_type == "einsum":
        return {position: _einsum_axis(call, position, shapes) for position in range(len(shapes))}
    if op_type in MATMULS:
        left, right = factors(op_type, len(shapes))
        if is_reflected(call.func):
            left, right = right, left
        axes = {left: len(shapes[left]) - 2, right: len(shapes[right]) - 1}
        return {position: axis if len(shapes[position]) > 1 else None for position, axis in axes.items()}
    return {}


def _table_comes_first(call: Call) -> bool:
    """`torch.embedding(weight, ids)`, against `torch.nn.functional.embedding(ids, weight)`."""
    return getattr(call.func, "__module__", None) != "torch.nn.functional"


def _einsum_labels(call: Call, shapes: Sequence[Shape]) -> tuple[list[list[str]], str]:
    """A label for each dimension of each operand, and the output's labels."""
    terms, arrow, output = str(call.args[0]).replace(" ", "").partition("->")
    if not arrow:
        output = "".join(label for label in terms if label.isalpha() and terms.count(label) == 1)
    labels = []
    for term, shape in zip(terms.split(","), shapes, strict=False):
        before, _, after = term.partition("...")
        hidden = len(shape) - len(before) - len(after)
        labels.append([*before, *(str(index) for index in reversed(range(hidden))), *after])
    return labels, output


def _einsum_axis(call: Call, position: int, shapes: Sequence[Shape]) -> int | None:
    labels, output = _einsum_labels(call, shapes)
    if position >= len(labels):
        return None
    others = {label for index, term in enumerate(labels) if index != position for label in term}
    own = [axis for axis, label in enumerate(labels[position]) if label in output and label not in others]
    return own[-1] if own else None


def matmul_axes(call: Call, position: int, shapes: Sequence[Shape]) -> tuple[Shape, Shape]:
    """The axes of this operand that a matmul sums over, and those that it alone gives the result."""
    rank = len(shapes[position])
    if call.op_type == "einsum":
        labels, output = _einsum_labels(call, shapes)
        if position >= len(labels):
            return (), ()
        others = {label for index, term in enumerate(labels) if index != position for label in term}
        kept = [axis for axis, label in enumerate(labels[position]) if label in output or label.isdigit()]
        own = (axis for axis in kept if labels[position][axis] not in others)
        return tuple(axis for axis in range(rank) if axis not in kept), tuple(own)
    if (axis := weight_axes(call, shapes).get(position)) is None:
        return (), ()
    other = next(shapes[each] for each in factors(call.op_type, len(shapes)) if each != position)
    spread = (1,) * rank + tuple(other)  # a stack that the other operand is broadcast over
    stacks = [each for each in range(rank - 2) if call.op_type == "matmul" and spread[each - rank] == 1]
    return (2 * rank - 3 - axis,), (*stacks, axis)


def multiply_accumulates(call: Call, shapes: Sequence[Shape], result: Shape, weights: Sequence[int]) -> int:
    """The work of one call, without bias. `weights` says which operands are weights."""
    op_type = call.op_type
    if op_type in CONVOLUTIONS:
        return math.prod(result) * math.prod(shapes[1][1:])
    if op_type in TRANSPOSED_CONVOLUTIONS:
        return math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if op_type == "einsum":
        sizes: dict[str, int] = {}
        for term, shape in zip(_einsum_labels(call, shapes)[0], shapes, strict=False):
            sizes |= {label: max(size, sizes.get(label, 0)) for label, size in zip(term, shape, strict=False)}
        return math.prod(sizes.values()) if len(shapes) > 1 else 0
    if op_type in GEMMS:
        return math.prod(result) * shapes[factors(op_type, len(shapes))[0]][-1]
    if op_type in RECURRENT:
        return math.prod(shapes[0][:-1]) * sum(math.prod(shapes[position]) for position in weights)
    if op_type == ATTENTION:
        query, key, value = shapes[:3]
        return math.prod(result[:-1]) * key[-2] * (query[-1] + value[-1])
    return 0

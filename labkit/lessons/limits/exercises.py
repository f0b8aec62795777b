"""Chapter 7's exercises, with their answers."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from labkit.bench.cases import Call
from labkit.lessons.limits import steps
from labkit.lessons.limits.predictions import LimitPrediction
from labkit.sim import Launch
from labkit.tasks import KernelTask, Prediction, Progress
from labkit.tasks.trials import Output, Rng, Trial, Trials
from labkit.ui.footprint import touched


def _blank(*shape: int) -> Tensor:
    """A float16 tensor for an estimate, which needs its size and not its values."""
    return torch.empty(shape, dtype=torch.float16)


def _logits(rng: Rng, rows: int, columns: int) -> Tensor:
    """Each row after the first breaks one short cut. A trial takes as many as it has rows."""
    x, ramp = rng.values(5, columns), torch.arange(columns)
    x[1] += 100  # a bare exp overflows
    x[2] -= 200  # and here it underflows
    # These two are so steep that only the true maximum will do, and lie below -1e9.
    x[3], x[4] = -1e10 * (ramp + 1), -1e10 * (columns - ramp)
    return x[:rows]


@LimitPrediction.of(
    "Which of the two floors above is the higher, and by how much?",
    "There are 8,192 programs, and each asks for its whole row at once. Will memory stand idle?",
    why="Each element is read once and written once, with a few operations between. So the kernel "
    "is as fast as a copy, and only moving fewer bytes could make it faster.",
)
def softmax_limit() -> Call:
    return partial(steps.softmax, torch.empty(8192, 4096))


@triton.jit
def log_softmax_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row, c = tl.program_id(0) * columns, tl.arange(0, BLOCK)
    # A spare lane holds -inf, which never wins the maximum, and whose exp adds 0 to the sum.
    x = tl.load(x_ptr + row + c, mask=c < columns, other=float("-inf"))
    x -= tl.max(x)
    # The log of a finished softmax would be -inf wherever a weight had underflowed to 0.
    tl.store(out_ptr + row + c, x - tl.log(tl.sum(tl.exp(x))), mask=c < columns)


@KernelTask.of(
    log_softmax_kernel,
    "Start from `softmax_kernel`. The load is the same, and so is taking away the maximum.",
    "With the maximum taken away, the result is `x - tl.log(tl.sum(tl.exp(x)))`.",
    real=lambda rng: Trial(torch.empty(8192, 1024), torch.empty(8192, 1024), 1024, 1024, grid=8192),
)
def log_softmax(rng: Rng) -> Trials:
    def trial(rows: int, columns: int) -> Trial:
        x, block = _logits(rng, rows, columns), max(triton.next_power_of_2(columns), 4)
        x[1:2, 0] -= 200  # its weight underflows, and its log must not
        return Trial(x, Output(x.log_softmax(1)), columns, block, grid=rows)

    for shape in [(1, 4), (1, 3), (3, 3), (5, 3), (3, 1)]:
        yield trial(*shape)
    yield trial(3, rng.long(1024))


@triton.jit
def logsumexp_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0) * columns
    top, total = float("-inf"), 0.0
    for start in range(0, columns, BLOCK):
        c = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row + c, mask=c < columns, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(x))
        # Each term so far is exp(x - top), and one factor turns them all into exp(x - new_top).
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    tl.store(out_ptr + tl.program_id(0), top + tl.log(total))


@KernelTask.of(
    logsumexp_kernel,
    "`total` is a sum of `exp(x - top)`, and the new terms are `exp(x - new_top)`.",
    "`exp(x - new_top)` is `exp(x - top) * exp(top - new_top)`. Multiply the old total by that.",
    real=lambda rng: Trial(torch.empty(2048, 8192), torch.empty(2048), 8192, 1024, grid=2048),
)
def logsumexp(rng: Rng) -> Trials:
    def trial(rows: int, columns: int, block: int) -> Trial:
        x = _logits(rng, rows, columns)
        x[0] = x[0].sort().values  # so that the maximum rises from block to block
        return Trial(x, Output(x.logsumexp(1)), columns, block, grid=rows)

    for shape in [(1, 2, 2), (1, 4, 2), (3, 5, 2), (5, 3, 2)]:
        yield trial(*shape)
    yield trial(1, rng.long(35), 2)
    yield trial(3, 2048, 1024)


@LimitPrediction.of(
    "A program asks for 256 floats, and can do nothing until they come. What can its SM do?",
    "All 256 programs together ask for 256 KiB at a time. Memory needs megabytes to keep busy.",
    why="Each program makes 1,024 trips, one after another, and each trip waits for its load. With "
    "only two programs on an SM, there is no other work to fill the wait.",
)
def small_blocks_limit() -> Call:
    return partial(
        steps.online_softmax, torch.empty(256, 131_072), BLOCK=256, STAGES=1, num_warps=4
    )


def _flops_per_byte(launch: Launch) -> int:
    M, N, K = (int(launch.arguments[size]) for size in "MNK")
    return 2 * M * N * K // launch.counts().bytes_loaded


@Prediction.of(
    "Follow one trip. It loads 64 × BLOCK_K of a, and as much of b, at 2 bytes each.",
    "Each of the 64 × 64 outputs gets BLOCK_K multiplies and as many adds. BLOCK_K cancels.",
    figure=_flops_per_byte,
    saying="The kernel does {} FLOPs for each byte that it loads.",
    why="A trip does 2 × 64 × 64 × BLOCK_K FLOPs on 2 × 128 × BLOCK_K bytes. The work grows with "
    "the tile's area and the loads with its edge, so tiles twice as wide and tall would do 64.",
    picture=lambda launch: touched(
        launch, title="Each output has one program, but each input is loaded by several"
    ),
)
def tile_intensity() -> None:
    steps.matmul(torch.ones(128, 64).half(), torch.ones(64, 128).half(), 64, 64, 32, num_warps=4)


@LimitPrediction.of(
    "Which of the two floors above is the higher, and by how much?",
    "With three stages, the next two trips' tiles are on their way while this one's are used.",
    why="The tiles are large enough for the L2 cache to keep up, and the stages hide the wait for "
    "them. What is left is the multiplying itself.",
)
def matmul_limit() -> Call:
    return partial(steps.matmul, _blank(4096, 4096), _blank(4096, 4096))


@triton.jit
def linear_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, out_ptr: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)  # a float16 total would round at every trip
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0)
        # This tile is of w.T, whose element (k, n) is w[n, k]. So the addresses do the turning.
        w = tl.load(w_ptr + n * K + k[:, None], mask=(n < N) & (k[:, None] < K), other=0)
        total += tl.dot(x, w)
    tl.store(out_ptr + m * N + n, total, mask=(m < M) & (n < N))


@KernelTask.of(
    linear_kernel,
    "Start from the loop of `matmul_kernel`. Only the second load changes.",
    "`tl.dot` needs a `(BLOCK_K, BLOCK_N)` tile, whose element `(k, n)` is `w[n, k]`.",
    "That is at `w_ptr + n * K + k[:, None]`. Mask both axes, with `other=0`.",
    real=lambda rng: Trial(
        *(_blank(2048, 2048) for _ in range(3)), 2048, 2048, 2048, 64, 64, 32, grid=(32, 32)
    ),
)
def linear(rng: Rng) -> Trials:
    def trial(M: int, N: int, K: int, *blocks: int) -> Trial:
        x, w = rng.values(M, K).half(), rng.values(N, K).half()
        if K == 96:  # a sum that overflows float16 in the first trip, and comes back in the last
            x[0, [0, -1]], w[0, 0], w[0, -1] = 300, 300, -300
        out = Output((x.double() @ w.double().T).half())
        grid = triton.cdiv(M, blocks[0]), triton.cdiv(N, blocks[1])
        return Trial(x, w, out, M, N, K, *blocks, grid=grid)

    # The three blocks differ, so that none can be taken for another.
    yield trial(2, 3, 4, 32, 64, 16)
    yield trial(35, 99, 33, 32, 64, 16)
    yield trial(2, 3, rng.long(0) // 32 + 99, 32, 64, 16)
    yield trial(80, 48, 96, 64, 64, 32)


def _attention_trial(rng: Rng, T: int, *constants: int, window: int | None = None) -> Trial:
    """One head. Of each five queries the first has mild scores, and the others break short cuts."""
    D, BLOCK_Q, _ = constants
    q, k, v, scale = rng.values(T, D) / 8, rng.values(T, D) / 4, rng.values(T, D), 8 / D
    q[:, :2], k[:, 0], k[:, 1] = 0, 4, torch.arange(T)
    q[1::5, 0], q[2::5, 0] = 4 * D, -4 * D  # a bare exp overflows, and underflows
    q[3::5, 1], q[4::5, 1] = 4 * D, -4 * D  # the maximum leaps from tile to tile, and falls
    if T > 140:  # a sum of these overflows float16
        q[0::5], v[:, -1] = 0, 2048
    q, k, v = q.half(), k.half(), v.half()
    scores = q.double() @ k.double().T * scale
    if window:
        scores.masked_fill_(~torch.ones(T, T).tril().triu(1 - window).bool(), -torch.inf)
    out, sizes = Output((scores.softmax(1) @ v.double()).half()), (T, window) if window else (T,)
    return Trial(q, k, v, out, *sizes, scale, *constants, grid=triton.cdiv(T, BLOCK_Q))


def _long_head(T: int, *window: int) -> Trial:
    return Trial(*(_blank(T, 64) for _ in range(4)), T, *window, 0.125, 64, 64, 64, grid=T // 64)


@triton.jit
def attend_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor, T: tl.tensor,
    scale: tl.tensor, D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    d = tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + i * D + d, mask=i < T, other=0)
    top = tl.full([BLOCK_Q], float("-inf"), tl.float32)
    total, mix = tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q, D], tl.float32)
    for start in range(0, T, BLOCK_K):
        j = start + tl.arange(0, BLOCK_K)
        k = tl.load(k_ptr + j[:, None] * D + d, mask=j[:, None] < T, other=0)
        v = tl.load(v_ptr + j[:, None] * D + d, mask=j[:, None] < T, other=0)
        scores = tl.where(j[None, :] < T, tl.dot(q, k.T) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        total = total * shrink + tl.sum(weights, axis=1)
        # The mix is a sum of the same weights, each times a value, so it shrinks by as much.
        mix = mix * shrink[:, None] + tl.dot(weights.to(tl.float16), v)
        top = new_top
    tl.store(out_ptr + i * D + d, mix / total[:, None], mask=i < T)


@KernelTask.of(
    attend_kernel,
    "Start from the last three lines of `logsumexp`'s loop. Each query has its own `top` and "
    "`total`, so reduce with `axis=1`, and write `new_top[:, None]` beside `scores`.",
    "Keep `weights = tl.exp(scores - new_top[:, None])`. This trip's part of `mix` is "
    "`tl.dot(weights.to(tl.float16), v)`.",
    "The old `mix` was weighted under the old `top`. Shrink it just as you shrink `total`.",
    schedules=2,
    real=lambda rng: _long_head(16_384),
)
def attend(rng: Rng) -> Trials:
    # The three sides differ, so that a missing [:, None] is refused at once, and on its own line.
    for shape in [(3, 16, 64, 32), (65, 16, 64, 32), (80, 64, 64, 64)]:
        yield _attention_trial(rng, *shape)
    yield _attention_trial(rng, rng.long(0) // 16 + 141, 16, 64, 32)


@LimitPrediction.of(
    "Its FLOPs set the higher floor. But those are only the two matmuls: the softmax is not there.",
    "Each score is scaled, masked, compared, shifted, raised, summed and converted. By what?",
    why="A score costs 256 FLOPs on the tensor cores, which are very quick at them, and about a "
    "dozen instructions of a thread, which take longer. That is why one exp2 is worth the trouble.",
)
def attention_limit() -> Call:
    q, k, v = (_blank(4, 16, 4096, 64) for _ in range(3))
    return partial(steps.attention, q, k, v)


@LimitPrediction.of(
    "Count the bytes: b alone is 4,096 × 16,384 × 2. Count the FLOPs: 2 × 16 × 4,096 × 16,384.",
    "Give both counts to `floors`, in a new cell.",
    why="Each element of b is loaded once, and used only 16 times. Whatever the tiles, that is 16 "
    "FLOPs for a byte, where the tensor cores need hundreds. So a model writes its tokens at the "
    "speed at which it can read its weights.",
)
def thin_limit() -> Call:
    return partial(
        steps.matmul, _blank(16, 4096), _blank(4096, 16_384), 16, 64, num_warps=4, num_stages=4
    )


@triton.jit
def windowed_kernel(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor,
    T: tl.tensor, window: tl.tensor, scale: tl.tensor,
    D: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * BLOCK_Q
    i, d = first + tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, D)[None, :]
    q = tl.load(q_ptr + i * D + d, mask=i < T, other=0)
    # A late query may see no key of the first tile. From -inf, its top would stay -inf, and
    # -inf - -inf is NaN. From a finite start, that trip's weights are exp(-inf), which is 0.
    top = tl.full([BLOCK_Q], -1e30, tl.float32)
    total, mix = tl.zeros([BLOCK_Q], tl.float32), tl.zeros([BLOCK_Q, D], tl.float32)
    # The loop runs from the oldest key that the first query sees, to the last query's own.
    for start in range(tl.maximum(first - window + 1, 0), first + BLOCK_Q, BLOCK_K):
        j = start + tl.arange(0, BLOCK_K)
        k = tl.load(k_ptr + j[:, None] * D + d, mask=j[:, None] < T, other=0)
        v = tl.load(v_ptr + j[:, None] * D + d, mask=j[:, None] < T, other=0)
        age = i - j[None, :]
        scores = tl.where((age >= 0) & (age < window), tl.dot(q, k.T) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        total = total * shrink + tl.sum(weights, axis=1)
        mix = mix * shrink[:, None] + tl.dot(weights.to(tl.float16), v)
        top = new_top
    tl.store(out_ptr + i * D + d, mix / total[:, None], mask=i < T)


@KernelTask.of(
    windowed_kernel,
    "Start from your `attend`. Query `i` sees key `j` where `(j <= i) & (j > i - window)`.",
    "If a program's first query is `first`, its keys run from `first - window + 1`, or 0, up to "
    "`first + BLOCK_Q`. Loop over only those.",
    "If a query sees no key of the first tile, `top - new_top` is `-inf - -inf`, which is NaN. "
    "Start `top` at -1e30.",
    schedules=2,
    real=lambda rng: _long_head(65_536, 512),
)
def windowed(rng: Rng) -> Trials:
    for T, window in [(3, 2), (67, 90), (131, 2), (199, 150)]:
        yield _attention_trial(rng, T, 16, 64, 32, window=window)
    yield _attention_trial(rng, 19, 16, 16, 32, window=1)
    yield _attention_trial(rng, 96, 64, 64, 64, window=32)
    yield _attention_trial(rng, 1152, 64, 64, 64, window=1088)  # past any look-back that is fixed


progress = Progress(
    {
        "Predict the softmax's limit": softmax_limit,
        "A log-softmax": log_softmax,
        "Keep a running sum": logsumexp,
        "Predict the limit of small blocks": small_blocks_limit,
        "Predict a tile's FLOPs for a byte": tile_intensity,
        "Predict the matmul's limit": matmul_limit,
        "A linear layer": linear,
        "Keep a running mix": attend,
        "Predict attention's limit": attention_limit,
        "Predict a thin matmul's limit": thin_limit,
        "A sliding window": windowed,
    }
)

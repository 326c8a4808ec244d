"""A process's memory and a step's time, from a traced pass and the way ZeRO divides the rest."""

from pipeline.config.train import TrainConfig
from training.distributed.parallel_config import ParallelConfig
from training.planning.hardware import Cluster, Device
from training.planning.trace import Pass
from training.planning.weights import Weights

# The CPU's are fitted to benchmarks/plan_accuracy.py. The GPU's are assumed, and tests/launch/test_plan_model.py holds
# their times against published runs.
_FRAGMENTATION = {"cpu": 1.3, "cuda": 1.1}  # Of what comes and goes in a step.
_COPIES_OF_THE_LARGEST = (0, 1, 2, 5)  # By ZeRO stage: for its gradient's norm and its collectives.
_SHARE_OF_PEAK = {"cpu": 0.85, "cuda": 0.65}  # That matmuls reach.
_SHARE_OF_BANDWIDTH = {"cpu": 1, "cuda": 0.8}  # Of a data sheet's, to memory and over links.
_COST_OF_OVERLAP = 0.2  # Of a hidden collective's time, as its kernels take cores from the matmuls.
_SECONDS_TO_START_AN_OPERATION = 10e-6
_TO_THE_HOST = 25e9  # bytes a second
_HOST_BANDWIDTH = 20e9  # for each process
# In parameters, as DeepSpeed is set up. Importing it to ask would take seconds.
_BUCKET, _MOST_GATHERED = {"cpu": 2e6, "cuda": 5e7}, 1e9
_BACKWARD_SHARE = 2 / 3  # of a pass


def checkpoint_size(weights: Weights, one: Pass, train: TrainConfig, layout: ParallelConfig) -> int:
    """Returns a checkpoint's bytes: the weights, the optimizer's state and any recurrent state."""
    return weights.size + weights.moments + one.carried * train.batch_size // layout.micro_batch_size


def _working_width(weights: Weights, layout: ParallelConfig) -> int:
    """Bytes of a weight as the model uses it, and of it and its gradient in a collective."""
    return 2 if weights.have_bf16_copies and layout.zero else 4


def _overlaps(train: TrainConfig, layout: ParallelConfig) -> bool:
    return bool(layout.zero and train.deepspeed.get("zero_optimization.overlap_comm", layout.device == "cuda"))


def memory(
    weights: Weights, one: Pass, train: TrainConfig, layout: ParallelConfig, device: Device, saves_once: bool = False
) -> dict[str, float]:
    """Returns the bytes on one device, by what holds them.

    Master weights, moments and accumulated gradients are fp32.
    """
    zero, processes, is_cpu = layout.zero, layout.processes, layout.device == "cpu"
    settings = {key.removeprefix("zero_optimization."): value for key, value in train.deepspeed.items()}
    share, bucket = weights.trained / processes, 4 * settings.get("reduce_bucket_size", _BUCKET[layout.device])
    offload = "none" if is_cpu else train.offload
    kept = 1.0 if offload == "none" else 0.0  # of the optimizer's share
    width = _working_width(weights, layout)
    held = weights.size * (1.5 if weights.have_bf16_copies and not zero else width / 4)
    if zero == 3:  # What was gathered for the forward pass stays for the backward one, up to a limit.
        live = 4 * settings.get("stage3_max_live_parameters", _MOST_GATHERED) + weights.largest
        copies = 1 / processes + (1 / layout.zero_group_size if layout.zero_group_size else 0)
        held = ((0 if offload == "all" else copies * weights.size) + min(weights.size, live)) * width / 4
    own_gradients = weights.trained if zero < 2 else 0
    shares = (0, 1, 2 if width == 4 else 1, 1)[zero]  # In fp32, stage 2 keeps the micro-batches' sum beside the latest.
    buffers = _FRAGMENTATION[layout.device] * _COPIES_OF_THE_LARGEST[zero] * weights.largest
    if zero:
        buffers += 2 * bucket if _overlaps(train, layout) else bucket
    # The optimizer's step comes after the activations are gone, and takes a flat copy of the gradients.
    passing = _FRAGMENTATION[layout.device] * max(one.peak, kept * share if zero else 0)
    carried = one.carried * train.batch_size / layout.data_parallel / layout.micro_batch_size
    # A checkpoint's copy is written while training goes on. The last one finds the step's memory free.
    saving = checkpoint_size(weights, one, train, layout) / processes
    if saves_once:
        saving -= passing + own_gradients
    return {
        "weights": held,
        "gradients": own_gradients + kept * shares * share,
        "buffers": buffers if is_cpu else buffers * width / 4,
        "optimizer": kept * (weights.moments / processes + share if zero else weights.moments),
        "activations": passing + carried,
        "saving": max(0, saving) if is_cpu else 0,
        "runtime": device.runtime,
    }


def step_seconds(
    weights: Weights, one: Pass, train: TrainConfig, layout: ParallelConfig, cluster: Cluster
) -> dict[str, float]:
    """Returns a step's seconds in the passes, in the optimizer, and in the collectives that the passes do not hide.

    Matmuls and attention run at shares of the peak FLOP/s, and all else at the memory bandwidth.
    """
    device, processes, is_cpu = cluster.device, layout.processes, layout.device == "cpu"
    passes = train.batch_size // layout.data_parallel // layout.micro_batch_size
    peak = device.fp32_flops if layout.precision == "fp32" else device.flops
    rate, bandwidth = _SHARE_OF_PEAK[layout.device] * peak, _SHARE_OF_BANDWIDTH[layout.device] * device.bandwidth
    work = (one.flops - one.attention_flops) / rate + one.attention_flops / (device.attention_share * peak)
    work += (one.traffic + 3 * weights.trained) / bandwidth  # The second adds up the gradients.
    starts = one.operations * _SECONDS_TO_START_AN_OPERATION
    each = work + starts if is_cpu else max(work, starts)  # A GPU works while the host goes on.

    is_offloaded = train.offload != "none" and not is_cpu
    update = (4 * weights.trained + 2 * weights.moments) / (_HOST_BANDWIDTH if is_offloaded else bandwidth)
    optimizer = (update + weights.muon_flops / rate) / (processes if layout.zero else 1)
    if is_offloaded:
        copies = (1 if layout.zero == 1 else passes) + (2 * passes if train.offload == "all" else 1)
        optimizer += copies * weights.trained / processes / _TO_THE_HOST

    collectives = passes * _exchange_seconds(one, layout, cluster)
    for times, seconds, beside in _zero_collectives(weights, layout, cluster, passes):
        hidden = min(seconds, beside * each) if _overlaps(train, layout) else 0
        collectives += times * (seconds - (1 - _COST_OF_OVERLAP) * hidden)
    repeated = (passes - 1) * (1 - _BACKWARD_SHARE) if one.caches_gradients else 0
    return {"passes": (passes + repeated) * each, "optimizer": optimizer, "collectives": collectives}


def _zero_collectives(
    weights: Weights, layout: ParallelConfig, cluster: Cluster, passes: int
) -> list[tuple[int, float, float]]:
    """Each kind in a step: how often it runs, for how many seconds, and beside what share of a pass."""

    def ring(size: float, processes: int) -> float:
        """An all-gather or a reduce-scatter. NCCL lays a ring through each of a node's network adapters."""
        link = cluster.device.link if processes <= cluster.processes_per_node else cluster.between_nodes
        sent = size * _working_width(weights, layout) / 4 * (processes - 1) / processes
        return sent / (_SHARE_OF_BANDWIDTH[layout.device] * link)

    once = ring(weights.trained, layout.processes)
    if layout.zero == 0:
        return [(1, 2 * once, 0)]
    if layout.zero < 3:  # DeepSpeed all-reduces the gradients, and after the optimizer it gathers the weights.
        return [(1 if layout.zero == 1 else passes, 2 * once, _BACKWARD_SHARE), (1, once, 0)]
    # A group's copy is stale after a step, so the first gather is among all.
    first, later = (ring(weights.size, size or layout.processes) for size in (0, layout.zero_group_size))
    forward = 1 - _BACKWARD_SHARE
    return [(1, first, forward), (passes - 1, later, forward), (passes, later + once, _BACKWARD_SHARE)]


def _exchange_seconds(one: Pass, layout: ParallelConfig, cluster: Cluster) -> float:
    """Ulysses' all-to-alls in a pass, for which attention waits. A node's processes share its network."""
    size, local = layout.sequence_parallel, min(layout.sequence_parallel, cluster.processes_per_node)
    seconds = max((local - 1) / cluster.device.link, (size - local) * cluster.processes_per_node / cluster.network)
    return one.attention_bytes / size * seconds / _SHARE_OF_BANDWIDTH[layout.device]

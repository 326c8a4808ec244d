"""Deciding where a run's training stands, and taking it to its end and its export."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

from launch.cluster.nodes.base import Nodes
from launch.display import say
from launch.stages.forking import with_moved_origin
from launch.stages.job import Job
from launch.stages.stage_processes import train_on
from pipeline.config.changes import refuse_training_changes, training_identity
from pipeline.config.render import as_yaml
from pipeline.config.schema import Config
from pipeline.errors import Crash, InputError, compiler_complaint, is_out_of_memory
from pipeline.io.storage import write_text
from pipeline.run.folder import RunFolder
from pipeline.run.metrics import read_metrics
from pipeline.shards.dataset import TRAIN
from pipeline.shards.manifest import Manifest
from training.checkpoints.folder import MARKER_NAME, Checkpoint, latest_checkpoint, remove_unfinished, set_aside_after
from training.data.source_epochs import describe_epochs, source_epochs
from training.distributed.devices import choose_parallel_config, fastest_precision
from training.distributed.parallel_config import Machine, ParallelConfig
from training.phase import aimed, in_steps, phases_of
from training.planning.layouts import LayoutChooser, describe_layout, is_worth_modelling
from training.planning.trace import Tracer
from training.progress import Progress
from training.stability.rollbacks import Rollbacks

_SHARDS_TO_COMPARE = 4
_TABLES_FACTOR, _SHORTEST_ROW = 16, 8
MEMORY_REMEDY = (
    "To need less memory: leave train.micro_batch_size, train.activation_checkpointing and train.zero at auto, "
    "use more processes, or set train.sequence_parallel or train.offload."
)
_UNCOMPILED = (
    "Warning: torch.compile failed: {}.\nThe run goes on uncompiled, with the same curve. Outside its matmuls, a step "
    "then moves about three times the bytes, which may halve a GPU's speed. A CPU loses up to a tenth. "
    "Compiling needs a C++ compiler, such as g++, on every node."
)


def with_usual_length(config: Config, manifest: Manifest | None) -> Config:
    """Returns the config with the sequence length by which to size micro-batches.

    Most of a task's examples are far shorter than `data.seq_len`.
    """
    if config.model.IS_TABLE:  # Each micro-batch makes a gradient as large as the tables, so there should be few.
        return config.updated("data", seq_len=max(_SHORTEST_ROW, config.data.seq_len // _TABLES_FACTOR))
    if not (config.tasks and manifest):
        return config
    lengths = [(task.example_tokens or 0) // task.examples for task in manifest.by_source(TRAIN).values()]
    return config.updated("data", seq_len=max(lengths))


def _chooser(config: Config, phase: int, layout: ParallelConfig, machines: Sequence[Machine]) -> LayoutChooser:
    manifest = Manifest.of(run := RunFolder.of(config))
    vocab_size = manifest.load_tokenizer(run).vocab_size
    return LayoutChooser(Tracer(config.in_phases[phase], layout, manifest, run, phase, vocab_size), machines)


def _has_dropout(config: Config) -> bool:
    """Some dropout is drawn by micro-batch, so another size could change the curve. A task's head has its own."""
    return bool(config.tasks) or any(getattr(config.model, key) for key in config.model.DROPOUTS)


@dataclass(frozen=True)
class TrainingPlan:
    """The checkpoint that training resumes from, and what has been learned about how to run it."""

    checkpoint: Checkpoint | None
    chosen: dict[int, ParallelConfig] = field(default_factory=dict)  # by phase: the layouts that `auto` has settled
    can_compile: bool = True

    @classmethod
    def of(cls, config: Config) -> Self:
        """Returns the plan that resumes from the run's latest checkpoint. The training processes check its bytes."""
        run = RunFolder.of(config)
        checkpoint = latest_checkpoint(run, verify=False)
        if checkpoint is None and run.export.exists():
            raise InputError(
                f"{run.root} holds an export, but no checkpoint to continue from. "
                f"Choose a new output, or move {run.export} away to start over."
            )
        return cls(checkpoint)

    def layouts(self, config: Config, machines: Sequence[Machine]) -> list[ParallelConfig]:
        """Returns each phase's processes, ZeRO stage, precision and micro-batch size on these machines."""
        marker = self.checkpoint.marker if self.checkpoint else None
        earlier = ({marker.progress.phase: marker.layout} if marker else {}) | self.chosen
        has_tasks = config.tasks and (run := RunFolder.of(config)).manifest.is_file()
        config = with_usual_length(config, Manifest.of(run) if has_tasks else None)
        layouts = [
            choose_parallel_config(phase, earlier.get(index), machines) for index, phase in enumerate(config.in_phases)
        ]
        return [layout.model_copy(update={"compiled": layout.compiled and self.can_compile}) for layout in layouts]

    def settle(self, config: Config, manifest: Manifest) -> Config:
        """Turns `train.epochs` into steps, and refuses data or settings that the checkpoint was not trained with."""
        config = in_steps(config, manifest)
        if self.checkpoint:
            if manifest.fingerprint != self.checkpoint.marker.data:
                raise InputError(
                    f"{RunFolder.of(config).manifest} lists other data than this run was trained on. "
                    "Remove it and restore the corpus as it was, or choose a new output. If an earlier release of "
                    "Maskwright began the run, its `maskwright preprocess` can make the same data again."
                )
            refuse_training_changes(with_moved_origin(self.checkpoint.marker.config, config), config)
        return config

    def carry_out(self, config: Config, job: Job, nodes: Nodes, deadline: float | None) -> None:
        """Trains to the last step, and restarts after a crash for as long as that reaches new checkpoints."""
        run, plan, restarts = RunFolder.of(config), self, 0
        if self.is_done(config):  # No training process would read the checkpoint, and find it damaged.
            if (sound := replace(self, checkpoint=latest_checkpoint(run))).step != self.step:
                sound.carry_out(config, job, nodes, deadline)
                return
            is_whole = self.step == self._progress(config).last_step(config.train)
            advice = f"Raise {config.train.length_key} to extend it." if is_whole else "It stopped early."
            say(f"Training is done, at step {self.step:,}. {advice}")
            return
        self._choose_layouts(config, nodes.machines())
        job.begin("train", self._announce_start(config, nodes.machines()))
        self._announce_epochs(config)
        if config.wandb.mode != "disabled":
            job.start_mirror()
        while not plan.is_done(config):
            try:
                plan._attempt(config, nodes, deadline)
                break
            except Crash as crash:
                started_from, plan = plan.step, replace(plan, checkpoint=self.of(config).checkpoint)
                message = plan._shrink(config, nodes.machines()) if is_out_of_memory(crash) else None  # noqa: SLF001
                if plan.can_compile and (complaint := compiler_complaint(crash)):
                    plan, message = replace(plan, can_compile=False), _UNCOMPILED.format(complaint.rstrip("."))
                if message:
                    say(message)
                    job.note("restart", message=message, step=plan.step)
                    continue
                restarts = 0 if plan.step > started_from else restarts
                if restarts == config.launch.max_restarts:
                    tried = f"\n{restarts} restarts in a row reached no new checkpoint." if restarts else ""
                    remedy = f"\n{MEMORY_REMEDY}" if is_out_of_memory(crash) else ""
                    raise Crash(f"{crash}{tried}{remedy}") from None
                restarts += 1
                say(message := f"{crash}\nRestarting from step {plan.step:,}.")
                job.note("restart", message=message, step=plan.step)
        for last in read_metrics(run.metrics)[-1:]:
            losses = [f"{name} {last[name]:.3f}" for name in ("loss", "valid_loss") if last.get(name) is not None]
            say(f"Trained to step {last['step']:,}: {', '.join(losses)}.")

    def is_done(self, config: Config) -> bool:
        return bool(self.checkpoint and self.checkpoint.marker.progress.is_done(config.train))

    @property
    def step(self) -> int:
        """The step that training resumes from, or 0."""
        return self.checkpoint.step if self.checkpoint else 0

    def _progress(self, config: Config) -> Progress:
        """The progress that the training processes start with."""
        progress = self.checkpoint.marker.progress if self.checkpoint else Progress()
        return aimed(progress, config, Manifest.of(RunFolder.of(config)))

    def _choose_layouts(self, config: Config, machines: Sequence[Machine]) -> None:
        """Settles each `auto` for the phases to come, and says why. One begun on such processes keeps its own."""
        marker, layouts = self.checkpoint.marker if self.checkpoint else None, self.layouts(config, machines)
        now = layouts[first := marker.progress.phase if marker else 0]
        if marker and marker.layout.has_processes(now.device, now.processes, now.sequence_parallel):
            first += 1
        for index, layout in islice(enumerate(layouts), first, None):
            if is_worth_modelling(phase := config.in_phases[index], layout, machines):
                goes_on = marker is not None and (index, layout.device) == (marker.progress.phase, marker.layout.device)
                choice = _chooser(config, index, layout, machines).best(keeps_size=goes_on and _has_dropout(phase))
                self.chosen[index] = choice.layout
                if choice.reason:
                    say(f"Phase {index + 1}: {choice.reason}" if len(layouts) > 1 else choice.reason)

    def _shrink(self, config: Config, machines: Sequence[Machine]) -> str | None:
        """Takes the next layout for the phase at hand, and says so, unless the user's settings leave none."""
        progress = self._progress(config)
        for phase in (phase.index for phase in phases_of(config, progress.horizons) if self.step in phase.steps):
            failed = self.layouts(config, machines)[phase]
            if choice := _chooser(config, phase, failed, machines).after(failed):
                self.chosen[phase] = choice.layout
                return (
                    f"Memory ran out under {describe_layout(failed)}. "
                    f"Trying {describe_layout(choice.layout)}, from step {self.step:,}."
                )
        return None

    def _attempt(self, config: Config, nodes: Nodes, deadline: float | None) -> None:
        run, machines = RunFolder.of(config), nodes.machines()
        set_aside_after(run, self.step)
        remove_unfinished(run)
        record = Rollbacks.of(run)
        if record.done and not self.checkpoint and record.training != training_identity(config):
            say("An attempt with other settings was rolled back here. This one leaves out none of its batches.")
            Rollbacks.path(run).unlink()
        write_text(run.config, as_yaml(config))  # The processes read it, and it may have been edited since.
        start = self.checkpoint.folder if self.checkpoint else None
        shards = [run.shards / file.path for file in islice(Manifest.of(run).files(), _SHARDS_TO_COMPARE)]
        nodes.check([*map(str, [run.config, run.manifest, *shards, *([start / MARKER_NAME] if start else [])])])
        try:
            train_on(nodes, machines, config, self.layouts(config, machines), start, deadline)
        finally:
            remove_unfinished(run)

    def _announce_epochs(self, config: Config) -> None:
        manifest, progress = Manifest.of(RunFolder.of(config)), self._progress(config)
        phases = phases_of(config, progress.horizons)
        for line in describe_epochs(source_epochs(manifest, phases, progress.bookmarks)):
            say(line)

    def _announce_start(self, config: Config, machines: Sequence[Machine]) -> str:
        """Returns the gist of it."""
        layout = self.layouts(config, machines)[self.checkpoint.marker.progress.phase if self.checkpoint else 0]
        steps = self._progress(config).horizons[-1].steps
        gist = f"{'Resuming' if self.checkpoint else 'Training'} from step {self.step:,} of {steps:,}."
        if config.train.tokens:
            say(f"A budget of {config.train.tokens:,} tokens makes {steps:,} steps.")
        if self.checkpoint:
            say(gist)
            both = zip(self.checkpoint.marker.layout, layout, strict=True)
            if changes := [f"{key} {old} → {new}" for (key, old), (_, new) in both if old != new]:
                say(f"The layout has changed ({', '.join(changes)}), so the run goes on alike but not bit for bit.")
        elif read_metrics(RunFolder.of(config).metrics):
            say("Starting from step 0: the last attempt left no checkpoint.")
        if layout.device == "cpu" and config.train.offload != "none":
            say("train.offload saves no memory here, as the CPU does the training too.")
        if layout.device == "cpu" and layout.precision not in ("fp32", fastest_precision("cpu")):
            say(f"This CPU emulates {layout.precision}, which is far slower than train.precision=auto.")
        return f"{gist} {layout.processes} × {layout.device}, ZeRO {layout.zero}, {layout.precision}."

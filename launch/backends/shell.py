"""The bash that starts Maskwright on a node. Only `launch.setup` is code; all else is quoted."""

import shlex
import sys

from launch.processes import PYTHON_FLAGS
from pipeline.config.kinds import SIDE_FILE_KEYS
from pipeline.config.launch import LaunchConfig
from pipeline.config.schema import Config
from pipeline.config.tree import settings_of
from pipeline.run_folder import RunFolder


def python_command(launch: LaunchConfig, module: str, *arguments: str, in_image: bool = False) -> list[str]:
    return [launch.python or ("python" if in_image else sys.executable), *PYTHON_FLAGS, module, *arguments]


def preparation(launch: LaunchConfig, exports: bool = True) -> list[str]:
    """A set-up line that fails ends the job."""
    lines = ["set -e", *launch.setup, "set +e"] if launch.setup else []
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in launch.env.items() if exports]


def agent_script(launch: LaunchConfig, run: RunFolder, job: str, prefix: str = "", in_image: bool = False) -> str:
    """For `bash -s`. In one block, so that no set-up line can read the rest of it."""
    arguments = str(run.root), job, f"{launch.node_timeout:g}"
    command = shlex.join(python_command(launch, "launch.nodes.agent", *arguments, in_image=in_image))
    return "\n".join(["{", *preparation(launch), f"exec {prefix}{command}", "} </dev/null", ""])


def local_paths(config: Config, stage: str) -> dict[str, str]:
    """What a stage's job must find on a disk, each with its key."""
    values, keys = settings_of(config), ["output", "data.dir", "fork_from"]
    keys += SIDE_FILE_KEYS * (stage == "preprocess")
    found = {values[key]: key for key in keys if values.get(key)}
    for key in ("corpus", "data.valid", "curate.exclude") * (stage == "preprocess"):
        found |= {source["path"]: key for source in values[key]}
    found |= {path: key for key in ("train_file", "valid_file") for task in values["tasks"] for path in task[key]}
    return {path: key for path, key in found.items() if "://" not in path}

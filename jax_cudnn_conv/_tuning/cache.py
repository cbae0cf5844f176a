"""The tuning cache on disk: one JSON file per problem, so that processes never have to merge."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .._backends.native import Gpu
from .._base.errors import logger
from .._passes.problem import Problem
from .plan import Plan, route_of

FORMAT = 1

_unwritable: set[Path] = set()


def _key(problem: Problem, gpu: Gpu) -> dict[str, Any]:
    options = problem.options
    return {
        "problem": str(problem),
        "gpu": gpu.model,
        "cudnn": gpu.cudnn,
        "implementation": options.implementation,
        "search": options.search,
        "workspace_limit": options.workspace_limit,
        "blocked_engines": list(options.blocked_engines),
    }


def _path(folder: Path, key: dict[str, Any]) -> Path:
    return folder / f"{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]}.json"


def load(problem: Problem, gpu: Gpu) -> Plan | None:
    if (folder := problem.options.cache_dir) is None:
        return None
    key = _key(problem, gpu)
    path = _path(folder, key)
    try:
        entry = json.loads(path.read_bytes())
        if entry["format"] != FORMAT or entry["key"] != key:
            raise ValueError(f"it is not of format {FORMAT}, or is for another problem")
        plan = Plan.from_json(entry["plan"])
        if not 0 <= plan.workspace <= problem.options.workspace_limit:
            raise ValueError("its workspace is over the limit")
        route_of(plan, problem)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, LookupError, TypeError, ArithmeticError) as error:
        logger.warning("Ignoring the damaged tuning cache entry %s: %r", path, error)
        return None
    return plan


def store(problem: Problem, gpu: Gpu, plan: Plan, seconds: float | None) -> None:
    if (folder := problem.options.cache_dir) is None:
        return
    key = _key(problem, gpu)
    entry = {
        "format": FORMAT,
        "key": key,
        "plan": plan.to_json(),
        "microseconds": seconds and round(seconds * 1e6, 1),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "entry")
            draft.write_text(json.dumps(entry, indent=1))
            os.replace(draft, _path(folder, key))
    except OSError as error:
        if folder not in _unwritable:
            _unwritable.add(folder)
            logger.warning(
                "Cannot write the tuning cache in %s, so the next process will tune again: %s", folder, error
            )

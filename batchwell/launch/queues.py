"""Which workers to start on this machine."""

import sys

from batchwell.config import environment
from batchwell.config.settings import Settings
from batchwell.errors import ConfigError
from batchwell.launch import devices


def default_queues(config: Settings) -> list[str]:
    """A queue for each GPU, or gpu0 if there is none, less the queues that serve no model."""
    models = config.models.values()
    gpus = [] if environment.variable("DEVICE") else devices.installed_gpus()
    count = len(devices.visible_entries(gpus)) if gpus else 0
    listed = {queue for model in models for queue in model.queues or ()}
    per_gpu = [f"gpu{number}" for number in range(count or 1)]
    queues = [queue for queue in per_gpu if any(model.served_on(queue) for model in models)]
    if any(gpu.fault for gpu in gpus):
        queues = _without_lost_cards(queues)
    # With no GPU, any gpuN runs on the CPU, so a config written for a larger machine still works.
    others = filter(devices.is_device_queue, listed) if not count else listed & {"cpu"}
    if not (queues := sorted({*queues, *others})):
        raise ConfigError(f"No model is served on {', '.join(per_gpu)}. Check their `queues`.")
    return queues


def _without_lost_cards(queues: list[str]) -> list[str]:
    """If all are lost they stay, and their workers say why they cannot start."""
    faults = {queue: fault for queue in queues if (fault := devices.fault_of(queue))}
    for queue, fault in faults.items():
        print(f"{queue}: {fault}", file=sys.stderr)
    return [queue for queue in queues if queue not in faults] or queues

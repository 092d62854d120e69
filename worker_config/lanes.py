"""Chunks come over channels of their own, so that a request never waits behind a queued job.

A channel has one prefetch limit. The main one is deep, for requests to merge. A model's bulk
channel is shallow: no worker hoards chunks, and so a faster GPU takes more of them.
"""

from typing import Any

from celery import bootsteps
from celery.worker import control
from kombu.common import ignore_errors
from kombu.messaging import Consumer

from batchwell.broker import names
from worker_config.host import Host

REQUEST_PREFETCH = 128
# One in the model, and one being fetched and prepared.
_CHUNKS_PER_REPLICA = 2


def bulk_prefetch(host: Host, model: str) -> int:
    return _CHUNKS_PER_REPLICA * len(host.crews[model].replicas)


class BulkLanes(bootsteps.StartStopStep):
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        consumer.bulk_lanes = []

    def start(self, consumer: Any) -> None:
        host, app = consumer.app.host, consumer.app
        consumer.bulk_lanes = []
        for model in host.crews:
            lane = Consumer(
                consumer.connection.channel(),
                [app.amqp.queues[queue] for queue in names.bulk_queues(host.queue, model)],
                accept=app.conf.accept_content,
                on_message=consumer.create_task_handler(),
                prefetch_count=bulk_prefetch(host, model),
            )
            consumer.bulk_lanes.append(lane)
            lane.consume()

    def stop(self, consumer: Any) -> None:
        # The channels stay open, for running chunks to be acknowledged.
        for lane in consumer.bulk_lanes:
            ignore_errors(consumer, lane.cancel)

    def shutdown(self, consumer: Any) -> None:
        self.stop(consumer)


@control.inspect_command()
def active_queues(state: Any) -> list[dict[str, Any]]:
    """List the task queues a worker is consuming from."""
    # In place of Celery's own, which knows one channel. Flower finds its queues here.
    lanes = [state.consumer.task_consumer, *getattr(state.consumer, "bulk_lanes", ())]
    return [dict(queue.as_dict(recurse=True)) for lane in lanes if lane for queue in lane.queues]

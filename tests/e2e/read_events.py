"""Prints, as JSON, the scalars that TensorBoard reads from a folder, each time that a line arrives on standard input.

`watching` is what a TensorBoard that has been running all along shows, `started` what a new one shows, and `stored`
is every event in the files. At the end of the input it prints the latest config, as text and as hyperparameters.
"""

import json
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.plugins.hparams import metadata

Scalars = dict[str, list[tuple[int, float]]]


def shown(reader: EventAccumulator) -> Scalars:
    reader.Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def stored(folder: str) -> Scalars:
    scalars: Scalars = {}
    for path in sorted(Path(folder).glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


def config(folder: str) -> dict[str, object]:
    reader = EventAccumulator(folder).Reload()
    content = reader.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    hparams = metadata.parse_session_start_info_plugin_data(content).hparams
    assert "config" in reader.PluginTagToContent("text")
    return {
        "text": reader.Tensors("config")[-1].tensor_proto.string_val[0].decode(),
        "hparams": {key: getattr(value, value.WhichOneof("kind")) for key, value in hparams.items()},
    }


def main(folder: str) -> None:
    watching = EventAccumulator(folder)
    for _ in sys.stdin:
        views = {"watching": shown(watching), "started": shown(EventAccumulator(folder)), "stored": stored(folder)}
        print(json.dumps(views), flush=True)
    print(json.dumps(config(folder)))


if __name__ == "__main__":
    main(sys.argv[1])

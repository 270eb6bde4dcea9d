"""A batch of reports as JSON. The types check what the endpoint receives, and describe it in the OpenAPI document.

Other modules import this one only for their annotations, because pydantic is slow to load.
"""

from typing import Annotated, Any, NotRequired

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from kernelrank.core.records.problem import MAX_TEXT
from kernelrank.core.records.times import LEAST_US, MOST_US
from kernelrank.serving.traffic.journal import BATCH_ID, MAX_SHAPES, MAX_TIMINGS, SOURCE

_CLOSED = ConfigDict(extra="forbid", strict=True)

Text = Annotated[str, Field(max_length=MAX_TEXT)]
Label = Annotated[str, Field(min_length=1, max_length=4096)]
Time = Annotated[float, Field(ge=LEAST_US, le=MOST_US)]


@with_config(_CLOSED)
class ShapeReport(TypedDict):
    problem: Annotated[str | dict[str, Any], Field(description="A problem, or its JSON text")]
    launches: Annotated[int, Field(ge=0, le=10**12, description="Since the client's last batch")]
    instance: NotRequired[Annotated[Label, Field(description="What was launched")]]
    model: NotRequired[Annotated[Text, Field(description="The id of the model that picked it")]]
    out_of_range: NotRequired[Annotated[bool, Field(description="Outside that model's training range")]]
    time_us: NotRequired[Annotated[Time, Field(description="One launch, if the client has timed it")]]
    best: NotRequired[Annotated[Label, Field(description="The fastest candidate, if the shape was audited")]]
    best_us: NotRequired[Annotated[Time, Field(description="Its time")]]
    timings: NotRequired[
        Annotated[dict[Label, Time], Field(max_length=MAX_TIMINGS, description="Each sent once")]
    ]


@with_config(_CLOSED)
class Batch(TypedDict):
    batch: Annotated[str, Field(pattern=f"^{BATCH_ID}$", description="A retry repeats this id")]
    source: Annotated[str, Field(pattern=f"^{SOURCE}$", description="The node, usually its host name")]
    op: Text
    device: Annotated[dict[str, str | int], Field(description="name, arch, cu_count and partition")]
    protocol: Annotated[Text, Field(min_length=1, description="How the times were measured")]
    toolchain: NotRequired[Annotated[Text, Field(description="The compiler and the runtime")]]
    digests: NotRequired[Annotated[dict[Label, Text], Field(description="Of the timed instances' binaries")]]
    shapes: Annotated[list[ShapeReport], Field(max_length=MAX_SHAPES)]


class Receipt(TypedDict):
    stored: Annotated[bool, Field(description="False for a batch that was stored before")]

"""Drafters, and the class that runs each `DrafterSpec`."""

from collections.abc import Callable
from typing import Any

from mlaserve.models.builder import Builder
from mlaserve.models.config import Dspark, Mtp, StreamMtp
from mlaserve.models.drafters.base import Drafter
from mlaserve.models.drafters.dspark import DsparkDrafter
from mlaserve.models.drafters.mtp import MtpDrafter
from mlaserve.models.drafters.stream_mtp import StreamMtpDrafter
from mlaserve.models.layers.vocabulary import Vocabulary

DRAFTERS: dict[type, Callable[[Builder, Any, Vocabulary], Drafter]] = {
    Mtp: MtpDrafter,
    StreamMtp: StreamMtpDrafter,
    Dspark: DsparkDrafter,
}

"""Drafters, and the class that runs each `DrafterSpec`."""

from collections.abc import Callable
from typing import Any

from mlaserve.models.builder import Builder
from mlaserve.models.config import Dspark, Eagle3, Mtp, PagedDspark, StreamMtp
from mlaserve.models.drafters.base import Drafter
from mlaserve.models.drafters.dspark import DsparkDrafter
from mlaserve.models.drafters.eagle3 import Eagle3Drafter
from mlaserve.models.drafters.mtp import MtpDrafter
from mlaserve.models.drafters.stream_mtp import StreamMtpDrafter
from mlaserve.models.layers.vocabulary import Vocabulary

DRAFTERS: dict[type, Callable[[Builder, Any, Vocabulary], Drafter]] = {
    Mtp: MtpDrafter,
    StreamMtp: StreamMtpDrafter,
    Dspark: DsparkDrafter,
    PagedDspark: DsparkDrafter,
    Eagle3: Eagle3Drafter,
}

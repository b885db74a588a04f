"""Static quantization of language models for ONNX Runtime, checked against the float model.

>>> import ortq
>>> outcome = ortq.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", output="smollm2")
>>> if outcome.passed:
...     print(ortq.Generator(outcome.folder).generate("Why is the sky blue?", greedy=True).text)
"""

from ._encoder import Answer, Encoder, Entity, Label
from ._errors import Error, GateWarning, ModelError, UsageError
from ._generator import Generator, Reply, Settings
from ._native import VERSION
from ._operations import BatchOutcome, Outcome, Result, compare, doctor, quantize, run

__version__ = VERSION
__all__ = [
    "Answer",
    "BatchOutcome",
    "Encoder",
    "Entity",
    "Error",
    "GateWarning",
    "Generator",
    "Label",
    "ModelError",
    "Outcome",
    "Reply",
    "Result",
    "Settings",
    "UsageError",
    "compare",
    "doctor",
    "quantize",
    "run",
]

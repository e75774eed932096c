"""Build bundles, push them and run them. docs/library.md is the guide."""

from typing import TYPE_CHECKING

from ..export.lazy import lazy_names

if TYPE_CHECKING:
    from ..export.errors import SkdeployError
    from .benchmarking import Benchmark, bench
    from .building import build, build_functions, build_language_model
    from .bundle import Bundle, Manifest
    from .chat import Chat, ChatFullError
    from .completion import generate, stream
    from .connection import connect
    from .deployment import Deployment
    from .diagnosis import Diagnosis, doctor
    from .failures import RunnerError
    from .history import ReleaseStatus, rollback, status
    from .pushing import PushResult, push, push_all
    from .reply import Reply, Result, Token
    from .selftest import SelfTestError
    from .speech.transcript import Partial, Segment, Transcript
    from .speech.transcription import Transcription, transcribe
    from .text.tool_calls import MalformedCall, ToolCall
    from .text.tools import load_tools
    from .transport import LinkError
    from .verification import Verification, verify
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "..export.errors": ["SkdeployError"],
            ".benchmarking": ["Benchmark", "bench"],
            ".building": ["build", "build_functions", "build_language_model"],
            ".bundle": ["Bundle", "Manifest"],
            ".chat": ["Chat", "ChatFullError"],
            ".completion": ["generate", "stream"],
            ".connection": ["connect"],
            ".deployment": ["Deployment"],
            ".diagnosis": ["Diagnosis", "doctor"],
            ".failures": ["RunnerError"],
            ".history": ["ReleaseStatus", "rollback", "status"],
            ".pushing": ["PushResult", "push", "push_all"],
            ".reply": ["Reply", "Result", "Token"],
            ".selftest": ["SelfTestError"],
            ".speech.transcript": ["Partial", "Segment", "Transcript"],
            ".speech.transcription": ["Transcription", "transcribe"],
            ".text.tool_calls": ["MalformedCall", "ToolCall"],
            ".text.tools": ["load_tools"],
            ".transport": ["LinkError"],
            ".verification": ["Verification", "verify"],
        },
    )

__all__ = [
    "Benchmark",
    "Bundle",
    "Chat",
    "ChatFullError",
    "Deployment",
    "Diagnosis",
    "LinkError",
    "MalformedCall",
    "Manifest",
    "Partial",
    "PushResult",
    "ReleaseStatus",
    "Reply",
    "Result",
    "RunnerError",
    "Segment",
    "SelfTestError",
    "SkdeployError",
    "Token",
    "ToolCall",
    "Transcript",
    "Transcription",
    "Verification",
    "bench",
    "build",
    "build_functions",
    "build_language_model",
    "connect",
    "doctor",
    "generate",
    "load_tools",
    "push",
    "push_all",
    "rollback",
    "status",
    "stream",
    "transcribe",
    "verify",
]

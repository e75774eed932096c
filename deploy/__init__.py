"""Build bundles, push them and run them. docs/library.md is the guide."""

from typing import TYPE_CHECKING

from ..export.lazy import lazy_names

if TYPE_CHECKING:
    from ..export.errors import SkdeployError
    from .bundles.building import build, build_functions, build_language_model
    from .bundles.bundle import Bundle, Manifest
    from .checks.benchmarking import Benchmark, bench
    from .checks.diagnosis import Diagnosis, doctor
    from .checks.verification import Verification, verify
    from .device.deployment import Deployment
    from .device.failures import RunnerError
    from .device.selftest import SelfTestError
    from .language.chat import Chat, ChatFullError
    from .language.completion import generate, stream
    from .language.options import ReplyOptions
    from .language.reply import Reply, Result
    from .release.connection import connect
    from .release.history import ReleaseStatus, rollback, status
    from .release.packing import PackResult, pack
    from .release.pushing import PushResult, push, push_all
    from .release.server_settings import ServerSettings
    from .release.service import ServiceStatus, install_service, uninstall_service
    from .release.serving import Server, serve
    from .speech.transcript import Partial, Segment, Transcript
    from .speech.transcription import Transcription, transcribe
    from .text.detokenizer import Token
    from .text.tool_calls import MalformedCall, ToolCall
    from .text.tools import load_tools
    from .transport import LinkError
else:
    __getattr__ = lazy_names(
        __name__,
        {
            "..export.errors": ["SkdeployError"],
            ".checks.benchmarking": ["Benchmark", "bench"],
            ".bundles.building": ["build", "build_functions", "build_language_model"],
            ".bundles.bundle": ["Bundle", "Manifest"],
            ".language.chat": ["Chat", "ChatFullError"],
            ".language.completion": ["generate", "stream"],
            ".release.connection": ["connect"],
            ".device.deployment": ["Deployment"],
            ".checks.diagnosis": ["Diagnosis", "doctor"],
            ".device.failures": ["RunnerError"],
            ".release.history": ["ReleaseStatus", "rollback", "status"],
            ".release.packing": ["PackResult", "pack"],
            ".release.pushing": ["PushResult", "push", "push_all"],
            ".release.server_settings": ["ServerSettings"],
            ".release.service": ["ServiceStatus", "install_service", "uninstall_service"],
            ".release.serving": ["Server", "serve"],
            ".language.options": ["ReplyOptions"],
            ".language.reply": ["Reply", "Result"],
            ".text.detokenizer": ["Token"],
            ".device.selftest": ["SelfTestError"],
            ".speech.transcript": ["Partial", "Segment", "Transcript"],
            ".speech.transcription": ["Transcription", "transcribe"],
            ".text.tool_calls": ["MalformedCall", "ToolCall"],
            ".text.tools": ["load_tools"],
            ".transport": ["LinkError"],
            ".checks.verification": ["Verification", "verify"],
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
    "PackResult",
    "Partial",
    "PushResult",
    "ReleaseStatus",
    "Reply",
    "ReplyOptions",
    "Result",
    "RunnerError",
    "Segment",
    "SelfTestError",
    "Server",
    "ServerSettings",
    "ServiceStatus",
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
    "install_service",
    "load_tools",
    "pack",
    "push",
    "push_all",
    "rollback",
    "serve",
    "status",
    "stream",
    "transcribe",
    "uninstall_service",
    "verify",
]

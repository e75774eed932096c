"""A voice assistant: speech to text, then a reply or a tool call, with both models on one board.

skdeploy build openai/whisper-tiny --board rpi5 -o ears
skdeploy build Qwen/Qwen3-0.6B --board rpi5 -o brain
skdeploy push --bundle ears --device pi@board
skdeploy push --bundle brain --device pi@board
arecord -q -f S16_LE -r 16000 | python voice_assistant.py ears brain --device pi@board
"""

import argparse
import sys

from skdeploy.deploy import Chat, Segment, SkdeployError, Transcription, connect

SYSTEM = "You are a voice assistant. Answer in one short sentence."
SET_LIGHT = {
    "name": "set_light",
    "description": "Set the brightness of a room's light.",
    "parameters": {
        "type": "object",
        "properties": {
            "room": {"type": "string"},
            "level": {"type": "integer", "description": "From 0, which is off, to 10."},
        },
        "required": ["room", "level"],
    },
}


def answer(chat: Chat, request: str) -> None:
    print(f"You: {request}", flush=True)
    result = chat.send(request)
    for call in result.tool_calls:
        # A model may give any arguments. Check them before they reach real hardware.
        print(f"Call: {call.name} {call.arguments}", flush=True)
    if result.text.strip():
        print(f"Assistant: {result.text.strip()}", flush=True)
    # Each request stands alone, so the context never fills.
    chat.reset()
    chat.warm()


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer spoken requests.")
    parser.add_argument("ears", help="a speech bundle")
    parser.add_argument("brain", help="a language bundle")
    parser.add_argument("--device", default="local", help="where both bundles were pushed")
    parser.add_argument("--audio", help="a recording; by default, live audio on stdin")
    parser.add_argument("--language", help="the spoken language; by default, it is detected")
    parser.add_argument("--no-tools", action="store_true", help="for a model that knows none")
    options = parser.parse_args()
    audio, tools = options.audio or sys.stdin.buffer, [] if options.no_tools else [SET_LIGHT]

    with (
        connect(options.ears, options.device) as ears,
        connect(options.brain, options.device) as brain,
        Chat(brain, system=SYSTEM, tools=tools, max_tokens=200) as chat,
        Transcription(ears, audio, language=options.language, partials=False) as events,
    ):
        chat.warm()  # The system prompt and the tools are computed before anyone speaks.
        for event in events:
            if isinstance(event, Segment) and event.text:
                answer(chat, event.text)


if __name__ == "__main__":
    try:
        main()
    except SkdeployError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)

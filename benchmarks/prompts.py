"""What the speed benchmark asks. Each round takes the next prompt of its kind."""

from pathlib import Path

GPL = Path("/usr/share/common-licenses/GPL-3")

NEW_TEXT = [
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain to a child how bread rises.",
    "What should I think about before adopting a dog?",
    "Write an email to my landlord about a broken heater.",
    "How do tides work, and why are there two a day?",
]

_CODE = """\
def read_settings(path):
    settings = {}
    with open(path) as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            key, _, value = line.partition("=")
            settings[key.strip()] = value.strip()
    if "port" in settings:
        settings["port"] = int(settings["port"])
    return settings
"""
_LETTER = """\
Dear Ms Okafor, thank you for you letter of the third of May. We have now looked at the roof above \
the kitchen, and found two broken tiles and a blocked gutter. Our roofer can come on Thursday \
morning, and the work should takes about three hours. Please leave the side gate unlocked, and \
move the bicycles away from the wall. There will be no charge for the repair."""
_NOTICE = """\
The library will be closed from Monday to Wednesday while the heating is replaced. Books that are \
due on those day can be left in the box beside the main door. The reading group will meets in the \
village hall instead, at the usual time of seven in the evening. We are sorry for any trouble, and \
hope to see you in a warmer building next week."""

EDITING = [
    f"Fix the grammar of this text, and change nothing else:\n\n{_LETTER}",
    f"Rename the function to load_settings, and give the whole code:\n\n```python\n{_CODE}```",
    f"Correct the mistakes in this notice, and change nothing else:\n\n{_NOTICE}",
]

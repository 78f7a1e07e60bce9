import re


def untagged(text):
    """Remove the tag from each mask, since tags differ between sessions."""
    return re.sub(r"(\[redacted-secret:\w+):[0-9a-f]{8}\]", r"\1]", text)

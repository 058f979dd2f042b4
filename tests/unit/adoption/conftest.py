import re
from pathlib import Path

import pytest

from celery_safeguards.producer import findings


@pytest.fixture
def found(monkeypatch, tmp_path, caplog):
    """Lists what has been logged. A line of code that ends in `# [name]` is shown as `[name]`."""
    monkeypatch.setattr(findings, "_found", {})
    monkeypatch.setenv(findings.FOLDER_VARIABLE, str(tmp_path))

    def label(match):
        line = Path(match[1]).read_text().splitlines()[int(match[2]) - 1]
        return line.partition("  # ")[2] or match[0]

    def found():
        assert "Unexpected" not in caplog.text
        return [
            (kind.name, re.sub(r"(/\S+):(\d+) \(\S+\)", label, text).replace(f"{__package__}.", ""))
            for message in caplog.messages
            for kind in findings.Kind
            if (text := message.removesuffix(f". {kind.value}")) != message
        ]

    return found

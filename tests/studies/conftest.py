import pytest


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but not laid out or saved, for a test that looks at none."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)

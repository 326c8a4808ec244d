import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from training.monitoring.weights_and_biases import choose_mode


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Stands where the W&B service would, on loopback."""
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{listening.server_port}")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.delenv("WANDB_MODE")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        yield listening
        listening.shutdown()


def test_auto_is_online_only_when_logged_in_and_reachable(server, tmp_path):
    assert choose_mode("auto") == "offline"
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password made-up\n")
    assert choose_mode("auto") == "online"
    server.shutdown()
    server.server_close()
    assert choose_mode("auto") == "offline"


def test_a_setting_wins_over_the_environment():
    assert (choose_mode("auto"), choose_mode("disabled")) == ("offline", "disabled")

import os
import pty
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from skdeploy.deploy.transport import LinkError, login, open_transport
from skdeploy.deploy.transport.ssh_config import resolve_route
from skdeploy.export.errors import SkdeployError
from tests.support.proxy import Proxy
from tests.support.servers import PASSWORD, USER, free_port, make_key, run, wait_until

ACCEPT = "StrictHostKeyChecking accept-new"


def home_of(device, **options):
    with open_transport(device, **options) as transport:
        return Path(transport.session.start_dir)


def test_an_alias_from_an_included_file_saved_on_windows(board, client):
    text = f"Host pi\n HostName 127.0.0.1\n Port {board.port}\n User {USER}\n"
    text += f" IdentityFile {board.key}\n"
    (client.folder / "boards.conf").write_text(text, encoding="utf-8-sig", newline="\r\n")
    client.configure(f"Include *.conf\n{ACCEPT}")
    assert home_of("pi") == board.home


def test_the_route_is_the_one_that_openssh_takes(client):
    client.configure(
        "Host pi\n HostName %h.lan\n User a\n Port 2200\n IdentityFile /keys/%r\n"
        "Host *.example\n User=b\n ProxyJump c@pi:23\n"
    )
    for device, flags in {
        "pi": ["pi"],
        "z@pi:2": ["-p2", "z@pi"],
        "tv.example": ["tv.example"],
        "root@[::1]:2222": ["-p2222", "root@::1"],
    }.items():
        said = run("ssh", "-F", client.config, "-G", *flags)
        expected = dict(line.split(" ", 1) for line in said.splitlines())
        host = resolve_route(device)[-1]
        assert [host.user, host.address, str(host.port)] == [
            expected[key] for key in ("user", "hostname", "port")
        ]
    jump, _ = resolve_route("tv.example")
    assert (jump.user, jump.address, jump.port) == ("c", "pi.lan", 23)
    assert jump.key_files == (Path("/keys/c"),)


@pytest.mark.parametrize("device", ["", "-oX=1", "a b", "pi:0", "pi:99999", "pi:x", "$(id)@pi"])
def test_a_malformed_device_is_refused(client, device):
    with pytest.raises(SkdeployError, match="is not a device"):
        resolve_route(device)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Port many", "many"),
        ("ProxyJump pi", "loop"),
        ("Include config", "includes itself"),
        ("Include ~absent/config\nIdentityFile ~absent/key", "~absent/key .* unknown user"),
        ("UserKnownHostsFile ~absent/hosts", "~absent/hosts .* unknown user"),
    ],
)
def test_a_wrong_configuration_is_named(client, text, cause):
    client.configure(text)
    with pytest.raises(SkdeployError, match=rf"\.ssh/config for pi: .*{cause}"):
        resolve_route("pi")


def test_a_board_behind_a_jump_host_or_a_proxy_command(new_board, client):
    gateway, board = new_board("openssh", forwards=True), new_board("dropbear")
    keys = f"IdentityFile {gateway.key}\nIdentityFile {board.key}\n{ACCEPT}\n"
    inner = f"Host inner\n HostName 127.0.0.1\n Port {board.port}\n User {USER}\n"
    with Proxy(gateway) as proxy:
        client.configure(f"{keys}{inner} ProxyJump {proxy.device}")
        with open_transport("inner") as transport:
            assert transport.run("pwd").strip() == str(board.home)
            proxy.fail_after(up=0)
            with pytest.raises(LinkError, match="Lost the link to inner"):
                transport.run("pwd")
    client.configure(f"{keys}{inner} ProxyCommand busybox nc %h %p")
    assert home_of("inner") == board.home


def test_a_jump_host_is_not_given_the_boards_password(new_board, client, monkeypatch):
    gateway = new_board("openssh")
    monkeypatch.setenv("SKDEPLOY_PASSWORD", PASSWORD)
    inner = f"Host inner\n HostName 127.0.0.1\n Port {gateway.port}\n User {USER}\n"
    client.configure(f"{ACCEPT}\n{inner} ProxyJump {gateway.device}")
    with pytest.raises(SkdeployError, match=r"refused the login.*an empty password"):
        home_of("inner")


def test_default_key_files_of_each_kind(board, client):
    client.configure(ACCEPT)
    for kind in ("rsa", "ecdsa", "ed25519"):
        key = make_key(client.folder / f"id_{kind}", kind)
        board.authorized_keys.write_text(key.with_suffix(".pub").read_text())
        assert home_of(board.device) == board.home


def test_a_locked_key_needs_its_passphrase(busybox, client, monkeypatch):
    client.configure(ACCEPT)
    key = make_key(client.folder / "id_ed25519", passphrase="sésame")
    busybox.authorized_keys.write_text(key.with_suffix(".pub").read_text())
    with pytest.raises(SkdeployError, match="locked or unreadable; `ssh-add` it"):
        home_of(busybox.device)
    monkeypatch.setattr(login, "ask_secret", lambda question: "sésame")
    assert home_of(busybox.device, password="wrong") == busybox.home


def test_a_key_in_the_agent(board, client, monkeypatch):
    client.configure(ACCEPT)
    # pytest's own folders can be too deep for a socket's name.
    with tempfile.TemporaryDirectory() as folder:
        address = Path(folder, "agent")
        with subprocess.Popen(["ssh-agent", "-Da", address], stdout=subprocess.DEVNULL) as agent:
            try:
                wait_until(address.exists, "the agent listens")
                monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
                run("ssh-add", board.key)
                assert home_of(board.device) == board.home
            finally:
                agent.terminate()


def test_an_agent_that_hangs_up_is_passed_over(busybox, monkeypatch):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as agent:
        agent.bind(f"{folder}/agent")
        agent.listen()
        threading.Thread(target=lambda: agent.accept()[0].close(), daemon=True).start()
        monkeypatch.setenv("SSH_AUTH_SOCK", f"{folder}/agent")
        assert home_of(busybox.device) == busybox.home


def test_a_password(board, client, monkeypatch):
    client.configure(ACCEPT)
    assert home_of(board.device, password=PASSWORD) == board.home
    monkeypatch.setenv("SKDEPLOY_PASSWORD", "wrong")
    with pytest.raises(SkdeployError, match=r"refused the login as pi.*Tried: a password"):
        home_of(board.device)


@pytest.mark.parametrize("kind", ["openssh", "dropbear"])
def test_the_empty_password_of_a_development_image(new_board, client, kind):
    board = new_board(kind, password_hash="")
    client.configure(ACCEPT)
    assert home_of(board.device) == board.home


def test_a_wrong_key(board, client):
    client.configure(f"IdentityFile {make_key(client.folder / 'other')}\n{ACCEPT}")
    with pytest.raises(SkdeployError, match=r"refused the login.*\.ssh/other.*ssh-copy-id"):
        home_of(board.device)


def test_a_terminal_is_asked_about_the_host_key_the_passphrase_and_the_password(new_board, client):
    board = new_board("dropbear")
    client.configure("")
    make_key(client.folder / "id_ed25519", passphrase="open sesame")
    program = (
        "import fcntl, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"
        "from skdeploy.deploy.transport import open_transport\n"
        "with open_transport(sys.argv[1]) as transport: print(transport.run('echo in as $USER'))"
    )
    ours, theirs = pty.openpty()
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    command = [sys.executable, "-c", program, board.device]
    with subprocess.Popen(command, start_new_session=True, **streams) as child:
        os.close(theirs)
        with os.fdopen(ours, "r+b", buffering=0) as terminal:
            answers = {"[yes/no] ": "yes", "id_ed25519: ": "open sesame", "password: ": PASSWORD}
            for question, answer in {**answers, "in as pi": ""}.items():
                shown = b""
                while question.encode() not in shown:
                    shown += terminal.read(1000)
                terminal.write(f"{answer}\n".encode())
            assert child.wait() == 0
    assert f"[127.0.0.1]:{board.port} ssh-ed25519 " in client.known_hosts.read_text()


def test_an_unknown_host_key_needs_consent_once(board, client):
    client.configure(f"IdentityFile {board.key}")
    client.known_hosts.write_text("@cert-authority * ssh-ed25519 AAAA\n# unfinished line")
    with pytest.raises(SkdeployError, match=r"unknown \(ssh-ed25519 SHA256:.*--accept-host-key"):
        home_of(board.device)
    assert home_of(board.device, accept_host_key=True) == board.home
    assert home_of(board.device) == board.home
    assert run("ssh-keygen", "-f", client.known_hosts, "-F", f"[127.0.0.1]:{board.port}")


def test_a_hashed_entry_for_a_key_that_is_not_the_preferred_kind(new_board, client):
    board = new_board("openssh")
    client.configure(f"IdentityFile {board.key}")
    public = (board.folder / "host_ecdsa.pub").read_text()
    client.known_hosts.write_text(f"[127.0.0.1]:{board.port} {public}")
    run("ssh-keygen", "-Hf", client.known_hosts)
    assert client.known_hosts.read_text().startswith("|1|")
    assert home_of(board.device) == board.home
    client.known_hosts.write_text(f"@revoked * {public}")
    with pytest.raises(SkdeployError, match="revoked"):
        home_of(board.device, accept_host_key=True)


def test_a_changed_host_key_is_refused_whatever_the_flags(board, client):
    make_key(client.folder / "old")
    entry = f"[127.0.0.1]:{board.port} {(client.folder / 'old.pub').read_text()}"
    client.known_hosts.write_text(entry)
    with pytest.raises(SkdeployError, match=r"(?s)has changed.*known_hosts:1.*ssh-keygen"):
        home_of(board.device, accept_host_key=True)
    assert client.known_hosts.read_text() == entry


def test_a_closed_port(client):
    with pytest.raises(LinkError, match=r"127\.0\.0\.1 port \d+: connection refused"):
        home_of(f"127.0.0.1:{free_port()}")


def test_a_port_that_says_nothing(board, client):
    client.trust(board, "ConnectTimeout 1")
    with Proxy(board) as proxy, pytest.raises(LinkError, match="while logging in"):
        proxy.fail_after(down=0, silent=True)
        home_of(proxy.device)


def test_an_alias_named_adb_is_still_reached_over_ssh(board, client, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))  # No adb can start.
    client.configure("Host ad*\n User nobody")
    with pytest.raises(SkdeployError, match="needs the program adb"):
        open_transport("adb")
    alias = f"HostName 127.0.0.1\nPort {board.port}\nUser {USER}\nIdentityFile {board.key}"
    client.configure(f"Match host other\nUser nobody\nHost box adb\n{alias}\n{ACCEPT}")
    assert home_of("adb") == home_of(f"adb:{board.port}") == board.home
    with pytest.raises(SkdeployError, match="needs the program adb"):
        open_transport("adb:R58M123")

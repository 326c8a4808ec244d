"""A stand-in for Google Cloud Storage on loopback, with the JSON API and the gRPC look-up of a bucket's layout.

gcsfs sends both to one endpoint, and makes the look-up only if that has TLS. The service is a process of its own,
because a process that has used gRPC cannot fork. Its one bucket is a folder.
"""

import datetime
import ipaddress
import json
import logging
import re
import select
import socket
import ssl
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response


@contextmanager
def gcs_service(folder):
    """Serves `folder/bucket`, and notes each look-up in `folder/look-ups`. Yields the variables that a client needs."""
    with subprocess.Popen([sys.executable, __file__, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        address, certificate = f"127.0.0.1:{int(process.stdout.readline())}", str(folder / "certificate.pem")
        yield {
            "STORAGE_EMULATOR_HOST": f"https://{address}",
            "SSL_CERT_FILE": certificate,
            "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": certificate,
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "true",
            "no_grpc_proxy": "127.0.0.1",
            # Otherwise gcsfs asks the cloud's metadata address for credentials, and for where it runs.
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"], address),
        }


def _json_api(folder):
    bucket, one_at_a_time = folder / "bucket", threading.Lock()

    def describe(name):
        status = (bucket / name).stat()
        return {"name": name, "size": str(status.st_size), "generation": str(status.st_mtime_ns)}

    def listing(prefix, delimiter):
        names = sorted(str(path.relative_to(bucket)) for path in bucket.rglob("*") if path.is_file())
        rests = [name[len(prefix) :] for name in names if name.startswith(prefix)]
        nested = {rest for rest in rests if delimiter and "/" in rest}
        return {
            "items": [describe(prefix + rest) for rest in rests if rest not in nested],
            "prefixes": sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in nested}),
        }

    def upload(request):
        _, record, content, _ = (b"\n" + request.data).split(b"\n--" + request.mimetype_params["boundary"].encode())
        path = bucket / (name := json.loads(record.partition(b"\n\n")[2])["name"])
        if request.args.get("ifGenerationMatch") == "0" and path.exists():
            return Response(status=412)
        path.parent.mkdir(parents=True, exist_ok=True)
        (temporary := folder / uuid.uuid4().hex).write_bytes(content.partition(b"\n\n")[2])
        temporary.replace(path)
        return describe(name)

    def answer(request):
        if not (found := re.fullmatch(r"(/upload|/download)?/storage/v1/b/bucket/o/?(.*)", request.path)):
            return Response(status=404)
        kind, name = found.groups()
        if kind == "/upload":
            return upload(request)
        if not name:
            return listing(request.args.get("prefix", ""), request.args.get("delimiter"))
        name, _, copy = name.partition("/rewriteTo/b/bucket/o/")
        if not (bucket / name).is_file():
            return Response(status=404)
        if copy:
            (bucket / copy).parent.mkdir(parents=True, exist_ok=True)
            (bucket / copy).write_bytes((bucket / name).read_bytes())
            return {"done": True, "resource": describe(copy)}
        if request.method == "DELETE":
            (bucket / name).unlink()
            return Response(status=204)
        if kind == "/download":
            content = (bucket / name).read_bytes()
            return Response(content).make_conditional(request, accept_ranges=True, complete_length=len(content))
        return describe(name)

    @Request.application
    def serve(request):
        request.get_data()
        with one_at_a_time:
            answered = answer(request)
        return answered if isinstance(answered, Response) else Response(json.dumps(answered))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def _control_api(folder):
    import grpc

    def get_storage_layout(_request, _context):
        with (folder / "look-ups").open("a") as notes:
            notes.write("GetStorageLayout\n")
        return b""  # A message with no field set: a standard bucket without hierarchical names.

    methods = {"GetStorageLayout": grpc.unary_unary_rpc_method_handler(get_storage_layout)}
    handler = grpc.method_handlers_generic_handler("google.storage.control.v2.StorageControl", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    return server, port


def _tls_context(folder):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=stand-in")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate, pem = builder.add_extension(address, False).sign(key, hashes.SHA256()), serialization.Encoding.PEM
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "certificate.pem", folder / "key.pem")
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context


def _forward(connection, context, json_port, control_port):
    """gRPC asks for HTTP/2 in its handshake, and the JSON API's client does not."""
    with suppress(OSError), context.wrap_socket(connection, server_side=True) as outer:
        port = control_port if outer.selected_alpn_protocol() == "h2" else json_port
        with socket.create_connection(("127.0.0.1", port)) as inner:
            for end in (outer, inner):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([outer, inner], [], [])[0]:
                    if not (received := source.recv(2**16)):
                        return
                    (inner if source is outer else outer).sendall(received)


def main(folder):
    _server, control_port = _control_api(folder)
    ends = _tls_context(folder), _json_api(folder), control_port
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    while listener in select.select([listener, sys.stdin], [], [])[0]:  # It ends when its input is closed.
        threading.Thread(target=_forward, args=(listener.accept()[0], *ends), daemon=True).start()
    _server.stop(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

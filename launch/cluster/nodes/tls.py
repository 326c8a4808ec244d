"""Mutual TLS under a certificate that is made for one rendezvous, so that only its holders can send a message."""

import ssl
import tempfile
from datetime import datetime


def new_credentials() -> str:
    """Returns a fresh self-signed certificate and its private key, as PEM."""
    from cryptography import x509  # Slow to import, and a job on one machine can do without it.
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=maskwright")
    always = datetime(1970, 1, 1), datetime(9999, 1, 1)  # The nodes' clocks need not agree.
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *always)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return (builder.sign(key, hashes.SHA256()).public_bytes(pem) + private).decode()


def tls_context(credentials: str, is_launcher: bool) -> ssl.SSLContext:
    """Returns a context that shows this certificate, and accepts no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_launcher else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    if is_launcher:
        context.num_tickets = 0
    with tempfile.NamedTemporaryFile("w", prefix="maskwright-") as file:  # `ssl` reads a key only from a file.
        file.write(credentials)
        file.flush()
        context.load_cert_chain(file.name)
        context.load_verify_locations(file.name)
    return context

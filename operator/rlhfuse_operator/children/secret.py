"""A job's token, and the key with which its pods know each other. The operator keeps neither and cannot read them."""

import secrets
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from rlhfuse.cluster.kubectl import Object
from rlhfuse.cluster.names import TLS_NAME
from rlhfuse_operator.job import Job

_CLOCK_SKEW = timedelta(days=1)
_LIFETIME = timedelta(days=3650)  # it is deleted with its job, which may be suspended for any time


def build_secret(job: Job) -> Object:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": job.child_metadata(job.stem),
        "immutable": True,
        "stringData": {"token": secrets.token_hex(32), **new_identity()},
    }


def new_identity() -> dict[str, str]:
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, TLS_NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {"tls.crt": certificate.public_bytes(pem).decode(), "tls.key": private.decode()}

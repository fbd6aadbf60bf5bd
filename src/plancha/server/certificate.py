"""The certificate for TLS, which can be replaced while connections go on."""

import ssl

from plancha.errors import PlanchaError
from plancha.files import user_path


class Certificate:
    def __init__(self, chain: str, key: str | None) -> None:
        self._chain, self._key = user_path(chain), user_path(key or chain)
        self.reload()

    def reload(self) -> None:
        """Into a new context, as one that fails to load a key is left with none."""
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self._chain, self._key, password="")
            self.key_and_chain = self._key.read_bytes(), self._chain.read_bytes()
        except OSError as error:
            raise PlanchaError(
                f"cannot use the certificate {self._chain} with its key: {error}"
            ) from error
        self._context = context

    def choose(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        """As an `sni_callback`, it runs in every handshake, whether or not a name was sent."""
        connection.context = self._context

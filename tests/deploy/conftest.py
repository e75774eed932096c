from tests.support.servers import board, client, new_board

__all__ = ["board", "client", "new_board"]

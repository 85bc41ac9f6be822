"""What every route needs: guards, bodies, ids, errors, sockets and media URLs."""

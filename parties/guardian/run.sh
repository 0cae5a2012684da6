#!/bin/sh
# In the guardian's folder: check the ledger, then serve.
set -eu

capc ledger verify
exec capc guard

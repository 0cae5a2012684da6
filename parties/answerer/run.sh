#!/bin/sh
# In the answerer's folder: check an export, train teachers on it, then serve.
set -eu
[ $# -eq 3 ] || { echo "usage: $0 RECORDS PERSON_COLUMN TEACHERS" >&2; exit 2; }

capc inspect "$1" --config "${CAPC_CONFIG:-party.toml}" --person "$2"
capc train "$1" --person "$2" --teachers "$3"
exec capc serve

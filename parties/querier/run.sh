#!/bin/sh
# In the querier's folder: buy labels for the cases, retrain on them, and see whether that helped.
set -eu
[ $# -eq 3 ] || { echo "usage: $0 CASES RECORDS EPSILON" >&2; exit 2; }

# Run again, this resumes, and does not pay twice.
capc ask "$1" --epsilon "$3" --out labels.csv
capc retrain "$2" --labels-file labels.csv --out model.safetensors --overwrite
capc evaluate "$2" --labels-file labels.csv

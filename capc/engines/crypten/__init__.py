"""The CrypTen engine: a second implementation to check and to time ours against. Unfit for deployment."""

UNFIT = (
    "The CrypTen engine is unfit for deployment: its masks can be guessed, the querier deals them, "
    "and its links are neither encrypted nor authenticated."
)

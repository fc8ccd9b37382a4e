# Candidate configs by kernel name, best first. `kernport ops --backend acme --json` lists the names.
# A kernel that is not named here, and a key that an entry leaves out, keep their defaults.

softmax_whole_rows:
  - META: {BLOCK_ROWS: 32}
  - META: {BLOCK_ROWS: 4}
  - META: {BLOCK_ROWS: 1}

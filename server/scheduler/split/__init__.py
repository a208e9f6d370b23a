"""The prefill/decode split. State travels from one server's host memory to the other's, and is a prefix hit there.

| Prefill server (`leases`)                              | Decode server (`pulls`)                                |
|--------------------------------------------------------|--------------------------------------------------------|
| 1. Computes the prompt, and pins its state on the host |                                                        |
|                                                        | 2. Claims what it lacks, by the request's ticket       |
| 3. Its ranks make checksums; it grants the blocks      |                                                        |
|                                                        | 4. Its ranks read and check them; the request may run  |
| 5. Unpins them when told, or when the lease runs out   |                                                        |

The schedulers say these things to each other (`protocol`, `line`), and only the ranks touch the bytes.
"""

"""The method, in torch alone. One decoding step reads:

1. `roles`: which tokens are markers, and whether the reply is inside its reasoning.
2. `truncation`: the instruct model decides which tokens may come next.
3. `mixing`: the base shifts their scores, and one is drawn.
4. `choice`: with `spread`, which of the samples go on once their openings are written.
"""

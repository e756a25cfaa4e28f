def render(r):
    return r["fingerprint"].encode()

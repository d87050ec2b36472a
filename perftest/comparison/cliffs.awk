# A table for each test: the automatic choice against the fastest forced protocol at each size.
END {
    forced = split("short bcopy zcopy rendezvous", protocol)
    for (t = 1; t <= tests; t++) {
        name = test[t]
        printf "\n%-10s %14s %14s  %-11s %6s\n", name, "automatic ns", "best forced ns", "forcing", "ratio"
        for (k = 1; k <= keys[name]; k++) {
            bytes = key[name, k]
            best = ""
            for (p = 1; p <= forced; p++) {
                if ((protocol[p], name, bytes) in typical &&
                    (best == "" || typical[protocol[p], name, bytes] < typical[best, name, bytes])) best = protocol[p]
            }
            ratio = typical["auto", name, bytes] / typical[best, name, bytes]
            points++
            cliffs += ratio > 1.15
            printf "%10s %14.1f %14.1f  %-11s %6.2f%s\n", size_text(bytes), typical["auto", name, bytes],
                typical[best, name, bytes], best, ratio, (ratio > 1.15 ? "  cliff" : "")
        }
    }
    printf "\n%d of %d sizes are more than 15%% slower than the best forced protocol\n", cliffs, points
}

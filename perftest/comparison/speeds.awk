# A table for each test: both libraries at each size, and how many times as fast rucx is.
END {
    for (t = 1; t <= tests; t++) {
        name = test[t]
        unit = is_latency(name) ? "us" : "MiB/s"
        row = is_latency(name) ? "%10s %14.3f %14.3f %9.2f\n" : "%10s %14.1f %14.1f %9.2f\n"
        printf "\n%-10s %14s %14s %9s\n", name, "rucx " unit, "UCX " unit, "speed-up"
        for (k = 1; k <= keys[name]; k++) {
            bytes = key[name, k]
            printf row, size_text(bytes), shown("rucx", name, bytes), shown("ucx", name, bytes),
                typical["ucx", name, bytes] / typical["rucx", name, bytes]
        }
    }
}

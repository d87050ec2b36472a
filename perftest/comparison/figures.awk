# Each figure for both libraries. Of a test named KIND=COUNT that follows one of its kind, the
# totals are also given as multiples of that one's.
function times(contender, name, earlier, figure) {
    return typical[contender, earlier, figure] > 0 ? typical[contender, name, figure] / typical[contender, earlier, figure] : 0
}

END {
    row = "%-18s %-26s %12.2f %12.2f\n"
    printf "\n%-45s %12s %12s\n", "", "rucx", "UCX"
    for (t = 1; t <= tests; t++) {
        name = test[t]
        split(name, part, "=")
        for (k = 1; k <= keys[name]; k++) {
            figure = key[name, k]
            printf row, name, figure, typical["rucx", name, figure], typical["ucx", name, figure]
            if (part[1] == kind && figure ~ /_(ms|KiB)$/) {
                printf row, "", "  times " test[t - 1], times("rucx", name, test[t - 1], figure),
                    times("ucx", name, test[t - 1], figure)
            }
        }
        kind = part[1]
    }
}

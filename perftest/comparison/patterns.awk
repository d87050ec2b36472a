# A row for each pattern through MPI: three times, and rucx's two speed-ups. Then the median and the worst row.
function summary(title, speed_up,    i, j, sorted, worst, behind) {
    for (i = 1; i <= rows; i++) {
        for (j = i; j > 1 && sorted[j - 1] > speed_up[i]; j--) sorted[j] = sorted[j - 1]
        sorted[j] = speed_up[i]
        if (j == 1) worst = i
        behind += (speed_up[i] < 0.995)
    }
    printf "%-16s median row %.2f, behind in %d of %d, worst row %.2f (%s)\n", title ":",
        (sorted[int((rows + 1) / 2)] + sorted[int(rows / 2) + 1]) / 2, behind, rows, sorted[1], title_of[worst]
}

END {
    printf "\n%-12s %-13s %5s %10s %10s %10s %9s %9s\n", "lane", "pattern", "size", "rucx us", "UCX us", "ob1 us", "over UCX", "over ob1"
    for (t = 1; t <= tests; t++) {
        name = test[t]
        for (k = 1; k <= keys[name]; k++) {
            row = key[name, k]
            split(row, part, "/")
            title_of[++rows] = name " " part[1] " " size_text(part[2])
            over_ucx[rows] = typical["over_ucx", name, row] + 0
            over_ob1[rows] = typical["over_ob1", name, row] + 0
            over_both[rows] = over_ucx[rows] < over_ob1[rows] ? over_ucx[rows] : over_ob1[rows]
            printf "%-12s %-13s %5s %10.3f %10.3f %10.3f %9.2f %9.2f\n", name, part[1], size_text(part[2]),
                typical["rucx", name, row] / 1000, typical["ucx", name, row] / 1000, typical["ob1", name, row] / 1000,
                over_ucx[rows], over_ob1[rows]
        }
    }
    print ""
    summary("over " ucx, over_ucx)
    summary("over ob1", over_ob1)
    summary("over the faster", over_both)
}

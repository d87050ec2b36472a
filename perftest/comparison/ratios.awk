# Reads "CONTENDER TEST KEY VALUE" lines in the order of their rounds. For each rival's time it prints
# how many times as fast rucx was in that same round, as the contender over_RIVAL.
{
    round = ++rounds[$1, $2, $3]
    time[$1, $2, $3, round] = $4
    if ($1 != "rucx") rival[NR] = $1 SUBSEP $2 SUBSEP $3 SUBSEP round
}
END {
    for (line = 1; line <= NR; line++) {
        if (!(line in rival)) continue
        split(rival[line], part, SUBSEP)
        print "over_" part[1], part[2], part[3], time[rival[line]] / time["rucx", part[2], part[3], part[4]]
    }
}

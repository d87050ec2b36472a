# Reads "CONTENDER TEST KEY VALUE" lines, and prints one for each CONTENDER, TEST and KEY with the
# VALUE that the fraction `rank` of them lie below, in the order in which they first came.
{
    name = $1 " " $2 " " $3
    if (!(name in count)) order[++names] = name
    for (i = ++count[name]; i > 1 && value[name, i - 1] > $4 + 0; i--) value[name, i] = value[name, i - 1]
    value[name, i] = $4 + 0
}
END {
    for (n = 1; n <= names; n++) {
        name = order[n]
        printf "%s %.3f\n", name, value[name, 1 + int(rank * (count[name] - 1) + 0.5)]
    }
}

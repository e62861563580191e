package grammar

import (
	"fmt"
	"strings"
)

// formats accept the usual spellings: no leap seconds, no year 0, no quoted mailboxes.
var formats = map[string]func() *automaton{
	"date":      builtin(datePattern),
	"time":      builtin(timePattern),
	"date-time": builtin(datePattern + "T" + timePattern),
	"duration":  builtin(`P(\d+W|(\d+D|\d+M(\d+D)?|\d+Y(\d+M(\d+D)?)?)(` + durationTime + `)?|` + durationTime + `)`),
	"uuid":      builtin(`(?i)[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}`),
	"uuid1":     uuid(1), "uuid3": uuid(3), "uuid4": uuid(4), "uuid5": uuid(5), "uuid6": uuid(6), "uuid7": uuid(7), "uuid8": uuid(8),
	"email":    builtin(`(?![\w%+'.-]{65})(?![!-~]*@[\w.-]*[\w-]{64})[\w%+'-]+(\.[\w%+'-]+)*@` + label + `(\.` + label + `)+`),
	"hostname": builtin(`(?![\w.-]*[\w-]{64})` + label + `(\.` + label + `)*`),
	"ipv4":     builtin(ipv4Pattern),
	"ipv6":     builtin(ipv6Pattern()),
	"uri": builtin(`[a-zA-Z][a-zA-Z\d+.-]*:(//([\w.~:-]+@)?([\w.~-]+(:\d{1,5})?)?(/` + uriChar + `*)*|/?` + uriChar + `+(/` + uriChar + `*)*)` +
		`(\?(` + uriChar + `|[/?])*)?(#(` + uriChar + `|[/?])*)?`),
}

// uuid is one of Pydantic's formats.
func uuid(version int) func() *automaton {
	return builtin(fmt.Sprintf(`(?i)[\da-f]{8}-[\da-f]{4}-%d[\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}`, version))
}

// formatLengths are counted, since an automaton would need as many copies of its states.
var formatLengths = map[string]int{"email": 254, "hostname": 253}

const (
	leapYear    = `(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)`
	year        = `([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])`
	datePattern = `(` + leapYear + `-02-29|` + year + `-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))`
	clock       = `([01]\d|2[0-3]):[0-5]\d`
	timePattern = clock + `:[0-5]\d(\.\d{1,9})?(Z|[+-]` + clock + `)`

	durationTime = `T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)`
	label        = `[a-zA-Z\d]+(-[a-zA-Z\d]+)*`
	octet        = `(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
	ipv4Pattern  = octet + `(\.` + octet + `){3}`
	uriChar      = `([\w.~!$&'()*+,;=:@-]|%[\da-fA-F]{2})`
)

// ipv6Pattern has a form for each number of groups before "::". An IPv4 address may stand for the last two.
func ipv6Pattern() string {
	const group = `[\da-fA-F]{1,4}`
	forms := []string{fmt.Sprintf(`(%s:){6}(%[1]s:%[1]s|%s)`, group, ipv4Pattern)}
	for left := range 8 {
		head, tail := ":", ""
		if left > 0 {
			head = fmt.Sprintf(`(%s:){%d}`, group, left)
		}
		if left < 7 {
			tail = fmt.Sprintf(`(%s:){0,%d}%[1]s`, group, 6-left)
		}
		if left < 6 {
			tail += fmt.Sprintf(`|(%s:){0,%d}%s`, group, 5-left, ipv4Pattern)
		}
		forms = append(forms, head+":("+tail+")?")
	}
	return strings.Join(forms, "|")
}

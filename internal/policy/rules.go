package policy

import (
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/metagate/metagate/internal/config"
	"github.com/metagate/metagate/internal/gate"
)

// ruleIndex finds the first rule that matches. The rules for other agents and for other paths cost
// a request nothing.
type ruleIndex struct {
	rules   []config.Rule
	shelves map[shelf][]int // positions in rules
	lengths []int           // of the shelves' starts, in order

	mu      sync.Mutex
	matched map[subject]int // spares a repeated request the rules that no shelf sets apart
}

// shelf is the agent that a rule names, and how its path starts. Either may be empty.
type shelf struct{ agent, start string }

// subject is everything that a rule can match in a network request.
type subject struct {
	agent, path, user, exe string
	uid                    uint32
	class                  gate.Class
	main, identified       bool
}

const (
	maxRemembered     = 4096
	maxRememberedPath = 512
)

func newRuleIndex(rules []config.Rule) *ruleIndex {
	x := &ruleIndex{rules: rules, shelves: map[shelf][]int{}, matched: map[subject]int{}}
	for i, rule := range rules {
		key := shelf{rule.Agent, rule.Path.Start()}
		x.shelves[key], x.lengths = append(x.shelves[key], i), append(x.lengths, len(key.start))
	}
	slices.Sort(x.lengths)
	x.lengths = slices.Compact(x.lengths)
	return x
}

// first returns the position of the first matching rule, or -1.
func (x *ruleIndex) first(caller *gate.Caller, request *gate.Request) int {
	if len(x.rules) == 0 || request.Layer != gate.Network || len(request.Path) > maxRememberedPath {
		return x.walk(caller, request)
	}
	process := &caller.Process
	key := subject{caller.Agent, request.Path, process.User, process.Exe, process.UID, request.Class, process.Main, caller.Identified()}
	x.mu.Lock()
	defer x.mu.Unlock()
	first, found := x.matched[key]
	if !found {
		if len(x.matched) >= maxRemembered {
			clear(x.matched)
		}
		first = x.walk(caller, request)
		key.path = strings.Clone(key.path) // or it would keep the whole request line alive
		x.matched[key] = first
	}
	return first
}

func (x *ruleIndex) walk(caller *gate.Caller, request *gate.Request) int {
	first, path := -1, unescaped(request.Path)
	folded := config.Fold(path)
	for _, length := range x.lengths {
		if length > len(folded) {
			break
		}
		for _, agent := range [...]string{caller.Agent, ""} {
			for _, i := range x.shelves[shelf{agent, folded[:length]}] {
				if first >= 0 && i >= first {
					break
				}
				if matches(&x.rules[i], caller, request, path) {
					first = i
				}
			}
		}
	}
	return first
}

func matches(rule *config.Rule, caller *gate.Caller, request *gate.Request, path string) bool {
	switch {
	case rule.Class != nil && *rule.Class != request.Class,
		!rule.Path.IsZero() && (request.Layer != gate.Network || !rule.Path.Match(path)),
		!rule.Command.IsZero() && !matchesCommand(rule, request):
		return false
	}
	process := &caller.Process
	if rule.User != "" && rule.User != process.User && rule.User != strconv.FormatUint(uint64(process.UID), 10) {
		return false
	}
	if !caller.Identified() {
		// Hiding the process must neither earn an allow nor dodge a deny.
		return *rule.Action != gate.Allow
	}
	return (rule.Exe.IsZero() || rule.Exe.Match(process.Exe)) &&
		(rule.MainProcess == nil || *rule.MainProcess == process.Main)
}

// matchesCommand lets only the whole command earn an allow, while any part of it can tighten.
func matchesCommand(rule *config.Rule, request *gate.Request) bool {
	return request.Layer == gate.Terminal && (rule.Command.Match(request.Command) ||
		*rule.Action != gate.Allow && slices.ContainsFunc(request.Forms, rule.Command.Match))
}

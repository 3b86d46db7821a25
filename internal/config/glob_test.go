package config

import (
	"math/rand/v2"
	"strings"
	"testing"
)

func TestTheQuickTestLosesNoMatch(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(parts ...string) string {
		var text strings.Builder
		for range 1 + random.IntN(4) {
			text.WriteString(parts[random.IntN(len(parts))])
		}
		return text.String()
	}
	matches, ruledOut := 0, 0
	for range 2000 {
		glob, err := NewGlob(pick("*", "*", "?", "k", "S", "é", "\u212a", " ", "[ks]", "[!k]", `\*`, "@", "|"))
		if err != nil {
			t.Fatal(err)
		}
		for range 50 {
			text := pick("k", "K", "\u212a", "s", "\u017f", "É", " ", "\n", "*", "`", "@", "|", "\xff")
			want := glob.regexp().MatchString(text)
			if glob.Match(text) != want || want && !strings.HasPrefix(Fold(text), glob.Start()) {
				t.Fatalf("%q on %q: got %t", glob, text, !want)
			}
			if want {
				matches++
			} else if !glob.MayMatch(text) {
				ruledOut++
			}
		}
	}
	if matches < 1000 || ruledOut < 1000 {
		t.Errorf("only %d matches and %d texts ruled out", matches, ruledOut)
	}
	if (Glob{}).Match("") {
		t.Error("a pattern that is not set matches")
	}
}

#include "tiling.h"

#include <algorithm>

namespace {

// So many even tasks for each thread keep them all busy to the end.
constexpr int PLENTY = 8;

// Few enough that a tile's scores stay in a core's second-level cache, and that its tasks, one for
// each KV head, keep every thread busy.
int rows_per_tile(int rows, int longest, int kv_heads, int group, int threads) {
    constexpr int FEWEST_QUERIES = 9, MOST_QUERIES = 48;
    const int most = std::max(1, MOST_QUERIES / group);
    if (longest > 2 * KV_SPLIT) return most;  // pieces share out the work without reading it twice
    const auto uneven = [&](int tasks) { return tasks % threads && tasks < PLENTY * threads; };
    const int fewest_tiles = (rows + most - 1) / most;
    int tiles = fewest_tiles;
    while (uneven(tiles * kv_heads) && rows / (tiles + 1) * group >= FEWEST_QUERIES) tiles++;
    return tiles == fewest_tiles ? most : (rows + tiles - 1) / tiles;
}

}  // namespace

Tiling Tiler::build(const Step& step, const int32_t* rows, int count, const Attention& spec,
                    int threads) {
    pages_ = step.pages;
    rows_.resize(count);
    int longest = 0;
    for (int i = 0; i < count; i++) {
        rows_[i] = rows ? rows[i] : i;
        longest = std::max(longest, step.positions[rows_[i]] + 1);
    }
    int group = 1;  // the most query heads of one KV head
    for (int kv = 0; kv < spec.kv_heads; kv++)
        group = std::max(group, spec.first_head[kv + 1] - spec.first_head[kv]);
    const int most_rows = rows_per_tile(count, longest, spec.kv_heads, group, threads);
    int most_pages = 0;
    whole_.clear();
    segments_.clear();
    for (int first = 0, end; first < count; first = end) {
        sequences_.clear();
        int tile_shortest = longest, tile_longest = 0;
        for (end = first; end < count && end - first < most_rows; end++) {
            const int table = step.tables[rows_[end]], length = step.positions[rows_[end]] + 1;
            if (end > first && pages_[table] != pages_[sequences_[0].table]) break;
            if (end == first || table != sequences_.back().table)
                sequences_.push_back({end - first, 0, table, 0});
            sequences_.back().end_query = end - first + 1;
            sequences_.back().end = std::max(sequences_.back().end, length);
            tile_shortest = std::min(tile_shortest, length);
            tile_longest = std::max(tile_longest, length);
        }
        const int first_segment = int(segments_.size());
        split(0, int(sequences_.size()), 0);
        int pages = 0;
        for (auto s = segments_.begin() + first_segment; s < segments_.end(); s++)
            pages += (s->end - 1) / PAGE_TOKENS + 1 - s->first_page;
        most_pages = std::max(most_pages, pages);
        whole_.push_back({&rows_[first], first, end - first, first_segment, int(segments_.size()),
                          tile_shortest, tile_longest, 0, tile_longest, -1, 0, 0});
    }
    const int slots = cut(spec.kv_heads, threads);
    relate();
    return {tiles_.data(), segments_.data(), int(tiles_.size()),
            slots,         most_rows,        most_rows * group,
            longest,       most_pages,       !slots && count == step.rows && independent(step)};
}

// Lists the tiles, in pieces those that are a large share of the work. Returns how many pieces.
int Tiler::cut(int kv_heads, int threads) {
    int64_t positions = 0;
    for (const Tile& tile : whole_) positions += int64_t(tile.longest) * kv_heads;
    const int64_t share = threads > 1 ? positions / (PLENTY * threads) : positions;
    int slots = 0;
    tiles_.clear();
    for (Tile tile : whole_) {
        if (tile.longest <= std::max<int64_t>(KV_SPLIT, share)) {
            tiles_.push_back(tile);
            continue;
        }
        for (tile.slot = slots; tile.from < tile.longest; tile.from += KV_SPLIT, slots++)
            tile.to = tile.from + KV_SPLIT, tiles_.push_back(tile);
    }
    return slots;
}

void Tiler::relate() {
    const auto page = [&](int tile) { return pages_[segments_[tiles_[tile].first_segment].table]; };
    for (int first = 0, end = 0; first < int(tiles_.size()); first = end) {
        while (end < int(tiles_.size()) && page(end) == page(first)) end++;
        for (int i = first; i < end; i++)
            tiles_[i].first_relative = first, tiles_[i].relatives = end - first;
    }
}

bool Tiler::independent(const Step& step) {
    written_.clear();
    for (int index = 0; index < int(tiles_.size()); index++)
        for (int r = 0; r < tiles_[index].count; r++) {
            const int row = tiles_[index].rows[r];
            written_.emplace_back(pages_[step.tables[row] + step.positions[row] / PAGE_TOKENS],
                                  index);
        }
    std::sort(written_.begin(), written_.end());
    // A tile reads the pages that it writes, so two writers of one page are found here too.
    for (int index = 0; index < int(tiles_.size()); index++)
        for (int s = tiles_[index].first_segment; s < tiles_[index].end_segment; s++)
            for (int at = segments_[s].first_page; at * PAGE_TOKENS < segments_[s].end; at++) {
                const int32_t page = pages_[segments_[s].table + at];
                const auto found =
                    std::lower_bound(written_.begin(), written_.end(), std::pair(page, 0));
                if (found != written_.end() && found->first == page && found->second != index)
                    return false;
            }
    return true;
}

int32_t Tiler::page_of(const Sequence& sequence, int page) const {
    return page * PAGE_TOKENS < sequence.end ? pages_[sequence.table + page] : -1;
}

// The sequences agree on `page`: one segment covers them for as long as they go on agreeing.
void Tiler::split(int first, int end, int page) {
    const Sequence* begin = sequences_.data() + first;
    const auto agree = [&](int at) {
        const int32_t id = page_of(*begin, at);
        return id >= 0 && std::all_of(begin + 1, begin + (end - first),
                                      [&](const Sequence& s) { return page_of(s, at) == id; });
    };
    int next = page + 1, longest = 0;
    while (agree(next)) next++;
    for (int i = first; i < end; i++) longest = std::max(longest, sequences_[i].end);
    segments_.push_back({begin->first_query, sequences_[end - 1].end_query, begin->table, page,
                         std::min(longest, next * PAGE_TOKENS)});
    for (int i = first, j; i < end; i = j) {
        const int32_t id = page_of(sequences_[i], next);
        for (j = i + 1; j < end && page_of(sequences_[j], next) == id;) j++;
        if (id >= 0) split(i, j, next);
    }
}

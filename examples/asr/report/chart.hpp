// A line chart in SVG.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <sstream>
#include <string>
#include <vector>

#include "asr/report/html.hpp"

namespace asr {

struct ChartPoint {
  double x;
  double y;
};

struct Curve {
  std::string label;
  /// Chooses the colour.
  std::size_t run;
  /// Chooses the dashes.
  std::size_t style;
  std::vector<ChartPoint> points;
};

/// Okabe and Ito's colours, which people who are colour-blind can tell apart.
inline const char* colour_of(std::size_t run) {
  constexpr std::array colours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777"};
  return colours.at(run % colours.size());
}

/// A long curve is drawn from the means of neighbours, so that the file stays small.
inline std::vector<ChartPoint> thinned(const std::vector<ChartPoint>& points) {
  const std::size_t count = std::min<std::size_t>(points.size(), 600);
  std::vector<ChartPoint> means;
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t first = i * points.size() / count;
    const std::size_t end = (i + 1) * points.size() / count;
    ChartPoint& mean = means.emplace_back(ChartPoint{0, 0});
    for (std::size_t j = first; j < end; ++j) {
      mean.x += points[j].x / static_cast<double>(end - first);
      mean.y += points[j].y / static_cast<double>(end - first);
    }
  }
  return means;
}

class ChartAxis {
 public:
  /// The axis is logarithmic if that is allowed, and the values are positive and far apart.
  ChartAxis(double low, double high, bool may_be_logarithmic)
      : logarithmic_(may_be_logarithmic && low > 0 && high > 20 * low) {
    low_ = logarithmic_ ? std::log10(low) : std::min(0.0, low);
    high_ = logarithmic_ ? std::log10(high) : std::max(0.0, high);
    high_ = high_ - low_ > 1e-300 ? high_ : low_ + 1;
  }

  /// From 0 to 1.
  double place(double value) const { return ((logarithmic_ ? std::log10(value) : value) - low_) / (high_ - low_); }

  /// A few round values.
  std::vector<double> ticks() const {
    const double rough = (high_ - low_) / 6;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    double step = 10 * power;
    for (const double factor : {5, 2, 1}) {
      step = factor * power >= rough ? factor * power : step;
    }
    step = logarithmic_ ? std::ceil(step) : step;
    std::vector<double> values;
    for (int i = 0; i < 8; ++i) {
      const double at = (std::floor(low_ / step) + i) * step;
      values.push_back(logarithmic_ ? std::pow(10, at) : at);
      if (logarithmic_ && high_ - low_ < 3) {
        values.push_back(3 * values.back());
      }
    }
    std::erase_if(
        values, [this](double value) { return std::isnan(place(value)) || std::abs(place(value) - 0.5) > 0.5 + 1e-9; });
    return values;
  }

 private:
  bool logarithmic_;
  double low_;
  double high_;
};

/// A figure with its title and its legend, against updates; empty if no curve has a point.
inline std::string chart_of(const std::string& title, std::vector<Curve> curves, bool may_be_logarithmic) {
  std::erase_if(curves, [](const Curve& curve) { return curve.points.empty(); });
  if (curves.empty()) {
    return "";
  }
  double last = 1;
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  for (Curve& curve : curves) {
    curve.points = thinned(curve.points);
    for (const ChartPoint& point : curve.points) {
      last = std::max(last, point.x);
      low = std::min(low, point.y);
      high = std::max(high, point.y);
    }
  }
  const ChartAxis across(0, last, /*may_be_logarithmic=*/false);
  const ChartAxis up(low, high, may_be_logarithmic);
  const auto x_of = [&](double value) { return 58 + (400 * across.place(value)); };
  const auto y_of = [&](double value) { return 222 - (212 * up.place(value)); };

  std::ostringstream html;
  html << std::fixed << std::setprecision(1) << "<figure><h3>" << escaped(title)
       << "</h3><svg viewBox='0 0 480 260' role=img aria-label='" << escaped(title) << "'>";
  for (const double tick : up.ticks()) {
    html << "<path class=grid d='M58 " << y_of(tick) << "h400'/><text text-anchor=end x=52 y='" << y_of(tick) + 4
         << "'>" << figure(tick) << "</text>";
  }
  for (const double tick : across.ticks()) {
    if (tick == std::floor(tick)) {
      html << "<text text-anchor=middle y=240 x='" << x_of(tick) << "'>" << figure(tick) << "</text>";
    }
  }
  html << "<text text-anchor=middle x=258 y=256>updates</text>";
  std::ostringstream legend;
  for (const Curve& curve : curves) {
    constexpr std::array dashes{"none", "7 4", "1 4", "9 4 1 4"};
    const std::string stroke = std::string("class=curve stroke='") + colour_of(curve.run) + "' stroke-dasharray='" +
                               dashes.at(curve.style % dashes.size()) + "'";
    html << "<path " << stroke << " d='M";
    for (const ChartPoint& point : curve.points) {
      html << x_of(point.x) << ' ' << y_of(point.y) << ' ';
    }
    const ChartPoint& end = curve.points.back();
    html << "'><title>" << escaped(curve.label) << "</title></path><circle r=3 fill='" << colour_of(curve.run)
         << "' cx='" << x_of(end.x) << "' cy='" << y_of(end.y) << "'/>";
    legend << "<span><svg width=28 height=10><path " << stroke << " d='M1 5h26'/></svg> " << escaped(curve.label)
           << ": " << figure(end.y) << "</span>";
  }
  return html.str() + "</svg><figcaption>" + legend.str() + "</figcaption></figure>\n";
}

}  // namespace asr
